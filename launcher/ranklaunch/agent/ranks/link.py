"""The Unix socket between a node's agent and a rank's actor. The agent asks; the actor replies and tells."""

import asyncio
import contextlib
import itertools
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

from ranklaunch.wire.messages import Message, Peer, Problem, R, Request, reply_or_problem

SOCKET_NAME = "agent.socket"  # in the scratch folder, which only the job's user may enter
BEAT_SECONDS = 2


class Beat(Message):
    """An actor's sign of life."""

    local_rank: int
    pid: int
    is_busy: bool = False  # it has hashed files since the last


class Link(asyncio.Protocol):
    def __init__(self, hear: Callable[[Any], None] = lambda message: None) -> None:
        self.server: Peer | None = None  # at the actor's end
        self.closed: asyncio.Future[None] = asyncio.Future()
        self.has_room = asyncio.Event()  # a rank's output waits for this, so that no buffer grows
        self._hear = hear
        self._unread = bytearray()
        self._numbers = itertools.count()
        self._awaited: dict[int, asyncio.Future[Any]] = {}
        self._serving: set[asyncio.Future[None]] = set()

    def send(self, message: object) -> None:
        if not self._transport.is_closing():
            data = pickle.dumps(message)
            self._transport.write(len(data).to_bytes(4, "big") + data)

    async def ask(self, request: Request[R]) -> R:
        number = next(self._numbers)
        answer = self._awaited[number] = asyncio.get_running_loop().create_future()
        self.send((number, request))
        if isinstance(reply := await answer, Problem):
            raise reply.error()
        return cast(R, reply)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.has_room.set()

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set_result(None)

    def pause_writing(self) -> None:
        self.has_room.clear()

    def resume_writing(self) -> None:
        self.has_room.set()

    def data_received(self, data: bytes) -> None:
        self._unread += data
        while len(self._unread) >= (end := 4 + int.from_bytes(self._unread[:4], "big")):
            message = pickle.loads(self._unread[4:end])
            del self._unread[:end]
            if not isinstance(message, tuple):
                self._hear(message)
            elif self.server:
                self._serving.add(serving := asyncio.ensure_future(self._answer(self.server, *message)))
                serving.add_done_callback(self._serving.discard)
            elif not (answer := self._awaited.pop(message[0])).cancelled():
                answer.set_result(message[1])

    async def _answer(self, server: Peer, number: int, request: Request[object]) -> None:
        self.send((number, await reply_or_problem(server.ask(request))))


@contextlib.contextmanager
def short_path(path: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes, however deep the temporary folder is."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
