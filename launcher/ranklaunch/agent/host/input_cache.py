"""A node's cache of staged inputs. An entry appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

from ranklaunch.errors import LaunchError
from ranklaunch.files import write_at


def cache_folder(env: Mapping[str, str]) -> Path:
    home = env.get("HOME") or os.path.expanduser("~")
    root = env.get("LAUNCH_CACHE_DIR") or f"{env.get('XDG_CACHE_HOME') or f'{home}/.cache'}/ranklaunch"
    return Path(os.path.abspath(root), "inputs")


class CacheEntry:
    def __init__(self, key: str, env: Mapping[str, str]) -> None:
        self.folder = cache_folder(env) / key
        self._draft: Path | None = None

    def write(self, pieces: Iterable[tuple[str, int, bytes]]) -> None:
        try:
            self._draft = self._draft or self._begin()
        except OSError as error:
            raise LaunchError(
                f"cannot keep inputs in {self.folder.parent}: {error.strerror}. "
                "Name a folder that you may write in LAUNCH_CACHE_DIR, in the spec's env."
            ) from None
        for name, offset, data in pieces:
            write_at(self._draft / name, offset, data)

    def commit(self) -> None:
        assert self._draft is not None
        try:
            self._draft.rename(self.folder)
        except OSError:
            shutil.rmtree(self._draft, ignore_errors=True)
            if not self.folder.is_dir():  # else another job, or a node that shares the disk, was first
                raise

    def _begin(self) -> Path:
        parent, prefix = self.folder.parent, f".draft-{os.uname().nodename}-"
        parent.mkdir(parents=True, exist_ok=True)
        for draft in parent.glob(f"{prefix}*"):
            pid = draft.name.removeprefix(prefix).partition(".")[0]
            if pid.isdecimal() and not psutil.pid_exists(int(pid)):
                shutil.rmtree(draft, ignore_errors=True)
        return Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}.", dir=parent))
