"""What the standby needs of Linux beyond the `os` module."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
from collections.abc import Mapping, Sequence

from ranklaunch_worker import protocol

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_ADDRESS_FIELDS = slice(45, 48)  # arg_start, arg_end and env_start in /proc/PID/stat, counted from the state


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


def first_environment() -> dict[str, str]:
    with open("/proc/self/environ", "rb") as file:
        entries = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0") if entry)
    return {name: value for name, _, value in entries}


def show_as(argv: Sequence[str], variables: Mapping[str, str]) -> None:
    """What `ps` shows. The command line is overwritten, and the variables take the room kept for them."""
    with open("/proc/self/stat", "rb") as stat:
        start, end, environment = map(int, stat.read().rpartition(b")")[2].split()[_ADDRESS_FIELDS])
    if not start:
        return
    line = b"\0".join(map(os.fsencode, argv))[: end - start - 1]
    ctypes.memmove(start, line.ljust(end - start, b"\0"), end - start)
    with open("/proc/self/environ", "rb") as file:
        room = re.search(protocol.ROOM_VARIABLE.encode() + b"= *", file.read())
    entries = os.fsencode("".join(f"{name}={value}\0" for name, value in variables.items()))
    entries += protocol.ROOM_VARIABLE.encode() + b"="
    if room and len(entries) <= len(room[0]):
        ctypes.memmove(environment + room.start(), entries, len(entries))
