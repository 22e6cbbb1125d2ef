"""This user's runs on this machine, wherever their folders are: by id, and in the order of the queue.

Each entry is a link to a run folder. A run's own lock shows whether it lives, so none can go stale.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time
from pathlib import Path

from ranklaunch.errors import LaunchError
from ranklaunch.store.run import RunFolder


def remember(run: RunFolder) -> None:
    with contextlib.suppress(OSError):  # then only its own folder finds it
        _link(_home() / "runs", run.record()["id"], run)


def known_runs() -> list[RunFolder]:
    return [run for _, run in _entries(_home() / "runs")]


def enqueue(run: RunFolder) -> None:
    for link, queued in _entries(_queue()):
        if queued.path == run.path:  # it is resumed, and goes to the end
            link.unlink(missing_ok=True)
    try:
        _link(_queue(), f"{time.time_ns():020}", run)
    except OSError as error:
        remedy = "Name a folder that you may write in XDG_STATE_HOME."
        raise LaunchError(f"cannot keep the queue in {_queue()}: {error.strerror}. {remedy}") from None


def ahead_of(run: RunFolder) -> RunFolder | None:
    """The first whose turn is not over. On cards that is once it has got its own; on the CPU, at its end."""
    for link, other in _entries(_queue()):
        if other.path == run.path:
            break
        with contextlib.suppress(LaunchError):
            if not other.has_driver():
                link.unlink(missing_ok=True)
            elif (status := other.stored_status())["state"] != "running" or status["device"] == "cpu":
                return other
    return None


def _home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "ranklaunch")


def _queue() -> Path:
    return _home() / "queue" / socket.gethostname()  # a home may be shared


def _link(folder: Path, name: str, run: RunFolder) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (link := folder / Path(name).name).unlink(missing_ok=True)
    link.symlink_to(run.path)


def _entries(folder: Path) -> list[tuple[Path, RunFolder]]:
    found = []
    for link in sorted(folder.glob("*")):
        with contextlib.suppress(OSError):
            if (run := RunFolder(link.readlink())).is_run():
                found.append((link, run))
            elif run.path.parent.exists():  # else its disk may not be mounted
                link.unlink()
    return found
