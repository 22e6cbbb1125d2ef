"""Telling the supervisor that a program has begun and that it has ended well.

A shell may hide a program's exit code. One that is gone without either an end or an error was killed.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import signal
import stat
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

from ranklaunch_worker import protocol


class Presence:
    def __init__(self, channel: protocol.Channel, stacks: BinaryIO, on_exit: Callable[[int], None]) -> None:
        """`on_exit` hears the code of an `os._exit`."""
        self._channel, self._stacks, self._on_exit = channel, stacks, on_exit
        self._pid = os.getpid()
        self._is_known = False

    def is_started_by_python(self) -> bool:
        """Then that program, not the shell, answers for this one."""
        pid = os.getppid()
        while pid > 1 and not self._channel.stacks(pid).exists():
            _, parent, session = _facts_of(pid)
            pid = 0 if session == pid == os.getsid(0) else parent
        return pid > 1

    def begin(self) -> None:
        if self._is_known or os.getpid() != self._pid:
            return
        fcntl.lockf(self._stacks, fcntl.LOCK_EX | fcntl.LOCK_NB)  # forks do not inherit it
        with open("/proc/self/cmdline", "rb") as file:
            arguments = [os.fsdecode(word) for word in file.read().rstrip(b"\0").split(b"\0")[1:]]
        parent_name, grandparent, _ = _facts_of(os.getppid())
        program = {
            "arguments": arguments,
            "setting": zlib.crc32(os.fsencode(ascii((os.getcwd(), sorted(os.environ.items()))))),
            "reads_a_pipe": stat.S_ISFIFO(os.fstat(0).st_mode),
            "in_background": signal.getsignal(signal.SIGINT)
            == signal.SIG_IGN,  # as a shell leaves it after &
            "has_time_limit": parent_name == b"timeout",
        }
        self._channel.send(
            "began", program=program, shell=grandparent if program["has_time_limit"] else os.getppid()
        )
        self._is_known = True
        # These leave without running the handlers of `atexit`.
        _precede("_exit", self._exit)
        for name in ("execv", "execve"):
            _precede(name, lambda *_, **__: self.end())

    def end(self) -> None:
        if self._is_known and os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                self._channel.send("ended")

    def _exit(self, status: int) -> None:
        if os.getpid() == self._pid:
            self._on_exit(status)
            self.end()


def _facts_of(pid: int) -> tuple[bytes, int, int]:
    """A process's name, parent and session."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        name, _, rest = file.read().partition(b"(")[2].rpartition(b")")
    _, parent, _, session, *_ = rest.split()
    return name, int(parent), int(session)


def _precede(name: str, first: Callable[..., None]) -> None:
    original = getattr(os, name)

    @functools.wraps(original)
    def preceded(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(os, name, preceded)
