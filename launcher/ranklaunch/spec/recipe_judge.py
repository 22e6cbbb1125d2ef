"""Runs in the ranks' Python (3.9 or later) as `python -c TEXT RECIPE SOCKET`, and judges a recipe's params.

It ends without an answer when its verdict might be out of date, and when nobody has asked for a minute.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import socket
import sys
from collections.abc import Iterable

from ranklaunch_worker.recipes import catalog

_IDLE_SECONDS = 60


def _stamps(files: Iterable[str]) -> dict[str, tuple[int, int]]:
    stamps = {}
    for file in files:
        with contextlib.suppress(OSError):
            facts = os.stat(file)
            stamps[file] = facts.st_ctime_ns, facts.st_size
    return stamps


def _imported_files() -> list[str]:
    """Without the worker package, whose link is gone after the first answer."""
    own = os.path.dirname(os.path.dirname(catalog.__file__))
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str) and not file.startswith(own)]


def _serve(recipe: str, line: socket.socket) -> None:
    line.settimeout(_IDLE_SECONDS)
    imported: dict[str, tuple[int, int]] = {}
    for question in line.makefile("rb"):
        if _stamps(imported) != imported:
            return
        importlib.invalidate_caches()
        problems = catalog.check_params(recipe, json.loads(question))
        imported = _stamps(_imported_files())
        line.sendall(json.dumps(problems).encode() + b"\n")


if __name__ == "__main__":
    try:
        _serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
    finally:
        os._exit(0)  # a thread of the user's module must not keep it alive
