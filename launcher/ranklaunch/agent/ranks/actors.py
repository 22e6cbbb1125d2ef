"""The agent's end of its ranks' actors: asking them, hearing them, and noticing when one is lost."""

import asyncio
import contextlib
import os
import signal
import socket
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ranklaunch.agent.ranks.link import BEAT_SECONDS, SOCKET_NAME, Beat, Link, short_path
from ranklaunch.background import every
from ranklaunch.wire import events as ev
from ranklaunch.wire import requests as rq
from ranklaunch.wire.messages import Peer, R, Request
from ranklaunch.wire.orders import ProcessOrder

SILENCE_SECONDS = 30  # no link lies between them, so silence is more likely load
_STACK_SECONDS = 6


class RankActors:
    def __init__(self, tell: Callable[[ev.Event], None]) -> None:
        self.busy_beats = 0
        self._tell = tell
        self._supervisors: dict[int, Peer] = {}  # all these are by local rank
        self._joined: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._lost: defaultdict[int, asyncio.Future[Any]] = defaultdict(asyncio.Future)
        self._ranks: dict[int, int] = {}
        self._watching: list[asyncio.Future[None]] = []

    async def listen(self, scratch: Path) -> None:
        listener = socket.socket(socket.AF_UNIX)
        with short_path(scratch / SOCKET_NAME) as address:
            listener.bind(address)
        self._server = await asyncio.get_running_loop().create_server(
            self._new_link, sock=listener, backlog=socket.SOMAXCONN
        )

    def add(self, local_rank: int, supervisor: Peer) -> None:
        self._supervisors[local_rank] = supervisor
        self._joined[local_rank].set()

    def lose(self, local_rank: int, fell_silent: bool = False) -> None:
        if not self._lost[local_rank].done():
            self._lost[local_rank].set_result(None)
            self._tell(ev.ActorLost(local_rank, fell_silent))

    async def start(self, order: ProcessOrder) -> None:
        if order.rank >= 0:
            self._ranks[order.local_rank] = order.rank
        await self._joined[order.local_rank].wait()
        await self._ask(order.local_rank, rq.StartProcess(order))

    async def ask_all(self, request: Request[R]) -> list[R]:
        """The replies of those that are not lost."""
        replies = await every(self._ask(local_rank, request) for local_rank in self._supervisors)
        return [reply for one in replies for reply in one]

    async def stacks(self) -> dict[int, rq.Stack]:
        async def stack(local_rank: int, rank: int) -> list[dict[int, rq.Stack]]:
            try:
                return await asyncio.wait_for(self._ask(local_rank, rq.TakeStacks()), _STACK_SECONDS)
            except asyncio.TimeoutError:
                return [{rank: rq.Stack(suspended=True)}]
            except Exception as error:  # no stack is worth the job
                self._tell(ev.Diagnostic(f"the stack of rank {rank} could not be read: {error}"))
                return [{rank: rq.Stack()}]

        replies = await every(stack(*pair) for pair in self._ranks.items())
        return {rank: stack for one in replies for found in one for rank, stack in found.items()}

    async def _ask(self, local_rank: int, request: Request[R]) -> list[R]:
        """Its reply, or none if it is lost."""
        reply = asyncio.ensure_future(self._supervisors[local_rank].ask(request))
        try:
            await asyncio.wait([reply, self._lost[local_rank]], return_when=asyncio.FIRST_COMPLETED)
            return [reply.result()] if reply.done() else []
        finally:
            reply.cancel()

    def _new_link(self) -> Link:
        missed_beats = 0

        def hear(message: ev.Event | Beat) -> None:
            nonlocal missed_beats
            missed_beats = 0
            if not isinstance(message, Beat):
                self._tell(message)
            elif message.local_rank in self._supervisors:
                self.busy_beats += message.is_busy
            else:
                self.add(message.local_rank, link)
                self._watching.append(asyncio.ensure_future(watch(message)))

        async def watch(actor: Beat) -> None:
            nonlocal missed_beats  # counted while we are awake, so that a stalled agent blames nobody
            while not link.closed.done() and missed_beats * BEAT_SECONDS <= SILENCE_SECONDS:
                missed_beats += 1
                await asyncio.wait([link.closed], timeout=BEAT_SECONDS)
            if fell_silent := not link.closed.done():
                with contextlib.suppress(OSError):
                    os.kill(actor.pid, signal.SIGKILL)  # its rank's guard then ends the rank
            self.lose(actor.local_rank, fell_silent)

        link = Link(hear)
        return link
