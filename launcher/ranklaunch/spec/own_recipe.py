"""Asking the ranks' Python about a user's recipe, which only an import can show."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import ranklaunch_worker

_IMPORT_SECONDS = 120
Problems = list[tuple[str, str]]


class Setting(NamedTuple):
    recipe: str
    python: str
    workdir: str
    env: Mapping[str, str]


class _Judge:
    """A process of `recipe_judge`. It ends with this object."""

    def __init__(self, setting: Setting, library: str) -> None:
        env = {**setting.env, "PYTHONDONTWRITEBYTECODE": "1"}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [library, env.get("PYTHONPATH")]))
        program = Path(__file__).with_name("recipe_judge.py").read_text("utf-8")
        self._line, theirs = socket.socketpair()
        self._line.settimeout(_IMPORT_SECONDS)
        with theirs:
            process = subprocess.Popen(
                [setting.python, "-c", program, setting.recipe, str(theirs.fileno())],
                cwd=setting.workdir,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        weakref.finalize(self, _end, process, self._line)

    def verdict(self, params: Mapping[str, object]) -> Problems | None:
        try:
            self._line.sendall(json.dumps(params).encode() + b"\n")
            with self._line.makefile("rb") as answers:
                return [(name, message) for name, message in json.loads(answers.readline())]
        except (OSError, ValueError):
            return None


def _end(process: subprocess.Popen[bytes], line: socket.socket) -> None:
    line.close()
    process.kill()
    process.wait()


class _Checker:
    """The import takes seconds, so a second question about one recipe, as in a sweep, keeps its judge."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._asked: tuple[int, Setting] | None = None
        self._kept: _Judge | None = None

    def problems(self, setting: Setting, params: Mapping[str, object]) -> Problems:
        """Empty also where there is no verdict."""
        with self._lock:
            asked = os.getpid(), setting  # a forked copy must not share the judge
            is_repeated, self._asked = asked == self._asked, asked
            judge, self._kept = self._kept if is_repeated else None, None
            if judge is None or (verdict := judge.verdict(params)) is None:
                with tempfile.TemporaryDirectory() as library:  # the worker package alone, as on a node
                    Path(library, "ranklaunch_worker").symlink_to(Path(ranklaunch_worker.__file__).parent)
                    judge = _Judge(setting, library)
                    verdict = judge.verdict(params)
            if is_repeated and verdict is not None:
                self._kept = judge
            return verdict or []


problems = _Checker().problems
