"""The standing polls of a gang's actors, and telling a lost actor from a lost node."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ranklaunch.cluster.connection import Cluster
from ranklaunch.cluster.member import Member, MemberLost
from ranklaunch.control.failures import Failure
from ranklaunch.control.known_errors import Blame

if TYPE_CHECKING:
    from ranklaunch.cluster.gang import GangNode

# Ray takes a minute to notice a cut link. An actor answers every second.
SILENCE_SECONDS = 8
LEASE_SECONDS = 10
# No link lies between the driver and its own node, so silence there is more likely load.
LOCAL_SILENCE_SECONDS = 30


@dataclass(frozen=True)
class Listener:
    spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Future[None]] = asyncio.ensure_future
    tell: Callable[[str], None] = lambda text: None
    warn: Callable[[str], None] = lambda text: None
    event: Callable[[Member, dict[str, Any]], None] = lambda member, event: None
    log: Callable[[Member, tuple[Any, ...]], None] = lambda member, chunk: None
    lost: Callable[[Member, Failure], None] = lambda member, failure: None
    environment: Callable[[Mapping[str, str]], None] = lambda env: None  # a node's, which may hold secrets


class Links:
    def __init__(self, cluster: Cluster, listener: Listener) -> None:
        self._cluster, self._listener = cluster, listener
        self._polls: list[asyncio.Future[None]] = []
        self._drained: dict[tuple[Member, str], asyncio.Event] = {}
        self._lost_nodes: set[str] = set()

    def open(self, node: GangNode) -> None:
        for member in node.members:
            for poll in ("poll_events", "poll_logs"):
                self._drained[member, poll] = asyncio.Event()
                self._polls.append(self._listener.spawn(self._poll(node, member, poll)))

    async def end_attempt(self, member: Member) -> None:
        """Kill the member's processes. Returns once all they wrote, or its loss, has been passed on."""
        marks = [self._drained[member, poll] for poll in ("poll_events", "poll_logs")]
        with contextlib.suppress(MemberLost):
            await member.call("end_attempt")
        for mark in marks:
            await mark.wait()
            if not member.is_lost:
                mark.clear()

    async def await_verdict(self, member: Member) -> bool:
        """Wait until a lost member's loss has been passed on. False if it was never polled."""
        mark = self._drained.get((member, "poll_events"))
        return mark is not None and await mark.wait()

    def close(self) -> None:
        for poll in self._polls:
            poll.cancel()
        self._polls, self._lost_nodes = [], set()

    async def _poll(self, node: GangNode, member: Member, poll: str) -> None:
        is_control = poll == "poll_events"
        silence = (LOCAL_SILENCE_SECONDS if node.is_local else SILENCE_SECONDS) if is_control else None
        deliver: Callable[[Member, Any], None] = self._listener.event if is_control else self._listener.log
        try:
            if is_control and not node.is_local:
                await member.call("hold_lease", LEASE_SECONDS, silence=silence)
            while True:
                for record in await member.call(poll, silence=silence):
                    if record == "drained":
                        self._drained[member, poll].set()
                    elif record == "busy":
                        member.signs_of_work += 1
                    else:
                        deliver(member, record)
        except MemberLost:
            if is_control and not member.was_abandoned:
                await self._report_loss(node, member)
        finally:
            self._drained[member, poll].set()

    async def _report_loss(self, node: GangNode, member: Member) -> None:
        offer, noticed = node.offer, time.time()
        if not node.is_local:
            await asyncio.sleep(1.2)  # the node's other actors, and Ray's own processes, may be just behind
            unreachable = member.fell_silent and all(other.is_lost for other in node.members)
            if unreachable:
                self._cluster.suspect(offer)
            if (unreachable or await self._cluster.has_lost(offer)) and not self._cluster.fault:
                self._report_node(node, member, "fell silent" if member.fell_silent else "went down")
                return
        member.dismiss()
        if self._cluster.fault:
            return  # which is the cause
        message = f"its supervising actor on {offer.host} {'fell silent' if member.fell_silent else 'died'}"
        advice = "Look for a lack of memory on that node, or for something that kills Ray's processes."
        self._listener.lost(member, Failure("actor_lost", message, noticed, blame=Blame.LOST, advice=advice))

    def _report_node(self, node: GangNode, member: Member, how: str) -> None:
        if node.offer.id not in self._lost_nodes:
            self._lost_nodes.add(node.offer.id)
            for other in node.members:
                other.dismiss()
            message = f"node {node.offer.host} ({node.offer.address}) is lost: it {how}"
            advice = "Check the machine and its link. retry.node_losses lets a job go on by itself."
            self._listener.warn(message)
            self._listener.lost(
                node.leader, Failure("node_lost", message, -math.inf, blame=Blame.LOST, advice=advice)
            )
