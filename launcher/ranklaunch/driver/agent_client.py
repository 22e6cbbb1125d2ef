"""The driver's handle on one node's agent. Every request ends as soon as the agent is known to be lost."""

from __future__ import annotations

import asyncio
import contextlib
from typing import cast

from ranklaunch.cluster.interface import NodeActors
from ranklaunch.errors import LaunchError
from ranklaunch.wire import requests as rq
from ranklaunch.wire.messages import Problem, R, Request


class AgentLost(Exception):
    def __init__(self, agent: AgentClient) -> None:
        self.agent = agent


class AgentClient:
    facts: rq.NodeFacts

    def __init__(self, actors: NodeActors) -> None:
        self.actors, self.offer, self.is_local = actors, actors.offer, actors.is_local
        self.host, self.name = actors.offer.host, actors.offer.name
        self.clock_lead = 0.0  # how far its clock is ahead of the driver's
        self.ranks: list[int] = []  # by local rank, once they are planned
        self.has_all_actors = True
        self.is_node_lost = False  # not only its agent
        self.silent_seconds = 0
        self.fell_silent = self.was_abandoned = False  # the latter if we gave up waiting for its files
        self.open_requests = self.signs_of_work = 0  # without polls
        self.drained = asyncio.Event()  # all of an ended attempt's news, or its own loss, has been passed on
        self._lost: asyncio.Future[None] = asyncio.Future()

    @property
    def is_lost(self) -> bool:
        return self._lost.done()

    @property
    def is_whole(self) -> bool:
        return self.has_all_actors and not self.is_lost

    async def ask(self, request: Request[R]) -> R:
        if self.is_lost:
            raise AgentLost(self)
        is_work = not isinstance(request, rq.Poll)
        self.open_requests += is_work
        try:
            answer = asyncio.wrap_future(self.actors.send(request))
            # An error counts as seen, if nobody waits.
            answer.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.wait([answer, self._lost], return_when=asyncio.FIRST_COMPLETED)
            reply = answer.result()
        except Exception as error:  # the agent's own come as a Problem, so it is gone
            self.give_up()
            raise AgentLost(self) from error
        finally:
            self.open_requests -= is_work
            self.signs_of_work += is_work
        if isinstance(reply, Problem):
            raise reply.error(f"on {self.host}: ")
        return cast(R, reply)

    def give_up(self) -> None:
        if not self.is_lost:
            self._lost.set_result(None)

    def dismiss(self) -> None:
        self.give_up()
        self.actors.kill()

    async def close(self) -> None:
        with contextlib.suppress(AgentLost, LaunchError, asyncio.TimeoutError):
            await asyncio.wait_for(self.ask(rq.Close()), 10)
        self.dismiss()
