"""Runs one command, and ends everything it started when it exits or its supervisor disappears.

This file is a script of its own. Its standard input is a socket to the supervisor: a JSON request
comes in, the pid and the exit code go out. Any further input announces a stop, and the end of
input is the order to kill. Given a pid, it guards that child instead, which a standby has started.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from typing import Any

COMMAND = [sys.executable, "-I", "-S", __file__]
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_LINGER_SECONDS = 0.5  # for a `tee` that still holds the last lines


def adopt_orphans() -> None:
    """From now on no descendant can slip away, not even a daemon, and no stray signal ends us."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, children do not inherit it
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray starts its processes with SIGINT blocked


def end_descendants() -> None:
    while has_children():
        for pid in descendants():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def has_children() -> bool:
    """Also reaps those that have ended."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            children.setdefault(int(stat.read().rpartition(b")")[2].split()[1]), []).append(int(pid))
    found = children.pop(os.getpid(), [])
    for parent in found:
        found.extend(children.pop(parent, []))
    return found


def _tell(**fields: Any) -> None:
    with contextlib.suppress(OSError):
        os.write(0, json.dumps({"time": time.time(), **fields}).encode() + b"\n")


def _start(request: dict[str, Any]) -> subprocess.Popen[bytes]:
    def prepare_child() -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if request["cpus"]:
            os.sched_setaffinity(0, request["cpus"])

    return subprocess.Popen(
        request["argv"],
        env=request["env"],
        cwd=request["cwd"],
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=prepare_child,
    )


class _Waiter:
    def __init__(self) -> None:
        self.is_stopping = False
        self._wake_up, signal_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(signal_end, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def for_command(self, pid: int) -> int | None:
        """Its exit code, or None once the supervisor has hung up."""
        while True:
            ended, status = os.waitpid(-1, os.WNOHANG)
            if ended == pid:
                return os.waitstatus_to_exitcode(status)
            if not ended and not self._sleep(None):
                return None

    def for_the_rest(self) -> None:
        """In a stop a shell dies at once, while the script behind it still saves."""
        deadline = time.monotonic() + _LINGER_SECONDS
        while has_children() and self._sleep(0.05) and (self.is_stopping or time.monotonic() < deadline):
            pass

    def _sleep(self, seconds: float | None) -> bool:
        for ready in select.select([0, self._wake_up], [], [], seconds)[0]:
            try:
                data = os.read(ready, 4096)
            except ConnectionError:
                data = b""
            if not data:
                return False
            self.is_stopping = self.is_stopping or ready == 0
        return True


def _command_lines(pids: list[int]) -> list[str]:
    lines = []
    for pid in pids[:3]:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", errors="replace") as file:
            lines.append(file.read(100).replace("\0", " ").strip())
    return [line for line in lines if line]


def main() -> None:
    if sys.argv[1:]:
        adopt_orphans()
        _guard(int(sys.argv[1]))
        return
    if os.fork():  # Ray kills an actor's direct children, which would leave the command unguarded
        os._exit(0)
    os.setsid()
    adopt_orphans()
    request = json.loads(sys.stdin.buffer.readline())
    try:
        child = _start(request)
    except OSError as error:
        culprit = error.filename or request["argv"][0]
        print(f"cannot run {culprit}: {error.strerror}", file=sys.stderr, flush=True)
        _tell(code=127 if isinstance(error, FileNotFoundError) else 126, killed=False)
        return
    _guard(child.pid)


def _guard(pid: int) -> None:
    waiter = _Waiter()
    _tell(pid=pid)
    code = waiter.for_command(pid)
    if code is not None:
        _tell(code=code, killed=False)
        waiter.for_the_rest()
        if has_children():
            _tell(left=_command_lines(left := descendants()), left_pids=left)
    end_descendants()
    if code is None:
        _tell(code=-signal.SIGKILL, killed=True)


if __name__ == "__main__":
    main()
