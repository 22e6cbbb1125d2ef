"""What the standby needs of Linux beyond the `os` module."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
from collections.abc import Sequence

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_ARGUMENTS_FIELDS = slice(45, 47)  # arg_start and arg_end in /proc/PID/stat, counted from the state


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def threads() -> list[int]:
    return [int(name) for name in os.listdir("/proc/self/task")]


def bind_to(cpus: Sequence[int]) -> None:
    for thread in threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cpus)


def show_as(argv: Sequence[str]) -> None:
    """Overwrite the command line that `ps` shows. Python has long since copied its own."""
    with open("/proc/self/stat", "rb") as stat:
        start, end = map(int, stat.read().rpartition(b")")[2].split()[_ARGUMENTS_FIELDS])
    if start:
        line = b"\0".join(map(os.fsencode, argv))[: end - start - 1]
        ctypes.memmove(start, line.ljust(end - start, b"\0"), end - start)
