"""The supervisor's end of a guarded process: its output, its pid and how it ended."""

import asyncio
import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ranklaunch.agent.ranks import guard
from ranklaunch.agent.warm_start import standby

_PIPE_BYTES = 1 << 20


class GuardedProcess:
    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        cpus: Sequence[int] = (),
        warm: standby.WarmStart | None = None,
    ) -> None:
        self.pid: int | None = None
        self.ending: dict[str, Any] | None = None  # code (negative for a signal), time, killed
        self.left_behind: list[str] = []  # commands that outlived it, and were killed
        self.left_pids: list[int] = []
        self.gone = False  # and all that it started, too
        self.why_plain = ""  # if the standby turned it down
        self._request = {"argv": list(argv), "env": dict(env), "cwd": cwd, "cpus": list(cpus)}
        self._cut_short: dict[str, Any] | None = None  # its ending, should the guard tell none
        self._start(warm)

    def _start(self, warm: standby.WarmStart | None) -> None:
        self._socket, theirs = socket.socketpair()
        self._unread = b""
        self._starter: subprocess.Popen[bytes] | None = None
        # Pipes, not files: `echo > /dev/stderr` would truncate a file.
        self._pipes: dict[str, int] = {}
        write_ends = []
        for stream in ("stdout", "stderr"):
            self._pipes[stream], write_end = os.pipe()
            write_ends.append(write_end)
            os.set_blocking(self._pipes[stream], False)
            with contextlib.suppress(OSError):
                fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        with theirs:
            if warm:
                with contextlib.suppress(OSError):  # then the socket closes unused, as after any refusal
                    standby.hand_over(warm, [theirs.fileno(), *write_ends])
            else:
                self._starter = subprocess.Popen(
                    guard.COMMAND, stdin=theirs.fileno(), stdout=write_ends[0], stderr=write_ends[1]
                )
        for write_end in write_ends:
            os.close(write_end)
        request = self._request | (warm.request if warm else {})
        self._socket.setblocking(not warm)  # a standby reads only after its import
        try:
            self._socket.sendall(json.dumps(request).encode() + b"\n")
        except (BlockingIOError, ConnectionError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.setblocking(False)

    async def wait_for_news(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        news = asyncio.Event()
        descriptors = [self._socket.fileno(), *self._pipes.values()]
        for descriptor in descriptors:
            loop.add_reader(descriptor, news.set)
        timer = loop.call_later(seconds, news.set)
        try:
            await news.wait()
        finally:
            timer.cancel()
            for descriptor in descriptors:
                loop.remove_reader(descriptor)

    def read(self) -> list[tuple[str, bytes]]:
        """New output by stream. Once `gone` is set, this was the last of it."""
        self._read_guard()
        output = []
        for stream, pipe in list(self._pipes.items()):
            data = None
            with contextlib.suppress(BlockingIOError):
                data = os.read(pipe, _PIPE_BYTES)
            if data:
                output.append((stream, data))
            if data == b"" or self.gone:
                os.close(self._pipes.pop(stream))
        return output

    def _signal_group(self, number: int) -> None:
        if self.pid is not None and self.ending is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def terminate(self, trainer: int | None) -> None:
        """Where the script behind a shell is known, a `tee` that it prints through is spared."""
        if self.awaits_standby:
            self.kill()
            self._cut_short = {"code": -signal.SIGTERM, "killed": False}
        with contextlib.suppress(OSError):
            self._socket.send(b"stopping")
        if trainer in (None, self.pid):
            self._signal_group(signal.SIGTERM)
        elif self.ending is None:
            for pid in filter(None, (trainer, self.pid)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)

    def kill(self) -> None:
        self._cut_short = {"code": -signal.SIGKILL, "killed": True}
        with contextlib.suppress(OSError):
            # A standby may take long to come to it. Its guard will then see the hang-up first.
            self._socket.shutdown(socket.SHUT_RDWR if self.awaits_standby else socket.SHUT_WR)

    @property
    def awaits_standby(self) -> bool:
        return self._starter is None and self.pid is None

    def _read_guard(self) -> None:
        while not self.gone:
            try:
                data = self._socket.recv(4096)
            except BlockingIOError:
                return
            except ConnectionError:
                data = b""
            *lines, self._unread = (self._unread + data).split(b"\n")
            for report in map(json.loads, lines):
                if "pid" in report:
                    self.pid = report["pid"]
                elif "plain" in report:
                    self.why_plain = report["plain"]
                elif "left" in report:
                    self.left_behind, self.left_pids = report["left"], report["left_pids"]
                else:
                    self.ending = report
            if not data and self.awaits_standby and not self._cut_short:
                self._start_plainly()
            elif not data:
                self._guard_left()

    def _start_plainly(self) -> None:
        self._socket.close()
        for pipe in self._pipes.values():
            os.close(pipe)
        self._start(None)

    def _guard_left(self) -> None:
        self._signal_group(signal.SIGKILL)  # only if the guard itself was killed
        presumed = self._cut_short or {"code": -signal.SIGKILL, "killed": False}
        self.ending = self.ending or {"time": time.time(), **presumed}
        self.gone = True
        self._socket.close()
        if self._starter:
            self._starter.wait()


async def run_to_end(
    argv: Sequence[str],
    env: Mapping[str, str],
    cwd: str,
    seconds: float,
    is_unwanted: Callable[[], bool] = lambda: False,
) -> tuple[int | None, str]:
    """A command's exit code and output. The code is None if the time ran out."""
    process = GuardedProcess(argv, env, cwd)
    deadline = time.monotonic() + seconds
    output = b""
    while not process.gone:
        if time.monotonic() > deadline or is_unwanted():
            process.kill()
        await process.wait_for_news(0.1)
        output = (output + b"".join(data for _, data in process.read()))[-_PIPE_BYTES:]
    assert process.ending is not None
    return None if process.ending["killed"] else process.ending["code"], output.decode(errors="replace")
