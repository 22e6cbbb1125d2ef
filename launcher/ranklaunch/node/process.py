"""The supervisor's end of a guarded process: its output, its pid and how it ended."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ranklaunch.node import guard

_PIPE_BYTES = 1 << 20


class GuardedProcess:
    def __init__(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: str, cpus: Sequence[int] = ()
    ) -> None:
        self.pid: int | None = None
        self.ending: dict[str, Any] | None = None  # code (negative for a signal), time, killed
        self.left_behind: list[str] = []  # commands that outlived it, and were killed
        self.gone = False  # and all that it started, too
        self._socket, theirs = socket.socketpair()
        self._unread = b""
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
            command = [sys.executable, "-I", "-S", guard.__file__]
            self._starter = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=write_ends[0], stderr=write_ends[1]
            )
        for write_end in write_ends:
            os.close(write_end)
        request = {"argv": list(argv), "env": dict(env), "cwd": cwd, "cpus": list(cpus)}
        self._socket.sendall(json.dumps(request).encode() + b"\n")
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
            try:
                data = os.read(pipe, _PIPE_BYTES)
                at_end = not data
            except BlockingIOError:
                data, at_end = b"", False
            if data:
                output.append((stream, data))
            if at_end or self.gone:
                os.close(self._pipes.pop(stream))
        return output

    def _signal_group(self, number: int) -> None:
        if self.pid is not None and self.ending is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def terminate(self, trainer: int | None) -> None:
        """Where the script behind a shell is known, a `tee` that it prints through is spared."""
        with contextlib.suppress(OSError):
            self._socket.send(b"stopping")
        if trainer in (None, self.pid):
            self._signal_group(signal.SIGTERM)
        elif self.ending is None:
            for pid in filter(None, (trainer, self.pid)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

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
                elif "left" in report:
                    self.left_behind = report["left"]
                else:
                    self.ending = report
            if not data:
                self._guard_left()

    def _guard_left(self) -> None:
        self._signal_group(signal.SIGKILL)  # only if the guard itself was killed
        self.ending = self.ending or {"code": -signal.SIGKILL, "time": time.time(), "killed": False}
        self.gone = True
        self._socket.close()
        self._starter.wait()


async def run_to_end(
    argv: Sequence[str], env: Mapping[str, str], cwd: str, seconds: float
) -> tuple[int | None, str]:
    """A command's exit code and output. The code is None if the time ran out."""
    process = GuardedProcess(argv, env, cwd)
    deadline = time.monotonic() + seconds
    output = b""
    while not process.gone:
        if time.monotonic() > deadline:
            process.kill()
        await process.wait_for_news(0.1)
        output = (output + b"".join(data for _, data in process.read()))[-_PIPE_BYTES:]
    assert process.ending is not None
    return None if process.ending["killed"] else process.ending["code"], output.decode(errors="replace")
