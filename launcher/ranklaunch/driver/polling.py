"""Each agent's standing poll and lease, and telling a lost actor from a lost node."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ranklaunch.background import every
from ranklaunch.cluster.interface import Cluster, RayLost
from ranklaunch.control.failures import Failure
from ranklaunch.control.known_errors import Blame
from ranklaunch.driver.agent_client import AgentClient, AgentLost
from ranklaunch.wire import requests as rq
from ranklaunch.wire.events import News

SILENCE_SECONDS = 8  # Ray takes a minute to notice a cut link, and an agent answers every second
LOCAL_SILENCE_SECONDS = 30  # no link lies between the driver and its own node, so it is more likely load
VERDICT_SECONDS = 1.2  # Ray's own processes on a dying node may be just behind its agent
LEASE = rq.HoldLease(seconds=10)  # for agents on other nodes than the driver's
_STALL_SECONDS = 2
_LONGEST_STALL_SECONDS = 600  # a driver that never comes back must not hold the cards for ever
ACTOR_ADVICE = "Look for a lack of memory on that node, or for something that kills Ray's processes."


@dataclass(frozen=True)
class Listener:
    spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Future[None]] = asyncio.ensure_future
    tell: Callable[[str], None] = lambda text: None
    warn: Callable[[str], None] = lambda text: None
    diagnose: Callable[[str], None] = lambda text: None
    news: Callable[[AgentClient, News], None] = lambda agent, news: None
    lost: Callable[[AgentClient, Failure], None] = lambda agent, failure: None
    environment: Callable[[Mapping[str, str]], None] = lambda env: None  # a node's, which may hold secrets


async def poll(agents: Sequence[AgentClient], cluster: Cluster, listener: Listener) -> None:
    """Until it is cancelled."""

    async def follow(agent: AgentClient) -> None:
        try:
            if not agent.is_local:
                await agent.ask(LEASE)
            while True:
                news = await agent.ask(rq.Poll())
                agent.silent_seconds = 0
                agent.signs_of_work += news.is_busy
                listener.news(agent, news)
                if news.is_drained:
                    agent.drained.set()
        except AgentLost as lost:
            listener.diagnose(f"the agent on {agent.host} is given up: {lost.__cause__!r}")
            if not agent.was_abandoned and (failure := await _verdict(agent, cluster)):
                if failure.kind == "node_lost":
                    listener.warn(failure.message)
                listener.lost(agent, failure)
        finally:
            agent.drained.set()

    async def count_silence() -> None:
        """In seconds that we were awake, so that a stalled driver blames nobody."""
        while True:
            await asyncio.sleep(1)
            for agent in (agent for agent in agents if not agent.is_lost):
                agent.silent_seconds += 1
                if agent.silent_seconds > (LOCAL_SILENCE_SECONDS if agent.is_local else SILENCE_SECONDS):
                    agent.fell_silent = True
                    agent.give_up()

    await every([count_silence(), *map(follow, agents)])


async def bridge_stalls(renew_leases: Callable[[], None]) -> None:
    """Until it is cancelled, keep the leases while our loop stands still, as on a stalled network disk.

    `renew_leases` is called from another thread. Nothing piles up in the driver meanwhile: the ranks train
    on, and their news waits on the nodes.
    """
    awake, done = time.monotonic(), threading.Event()

    def watch() -> None:
        while not done.wait(1):
            if _STALL_SECONDS < time.monotonic() - awake < _LONGEST_STALL_SECONDS:
                renew_leases()

    threading.Thread(target=watch, daemon=True).start()
    try:
        while True:
            await asyncio.sleep(1)
            awake = time.monotonic()
    finally:
        done.set()


async def _verdict(agent: AgentClient, cluster: Cluster) -> Failure | None:
    """None if the death of Ray itself is the cause."""
    offer, noticed = agent.offer, time.time()
    is_node_lost = agent.fell_silent and not agent.is_local
    if not agent.is_local:
        await asyncio.sleep(VERDICT_SECONDS)
        cluster.suspects.add(offer.id)
        with contextlib.suppress(RayLost):
            is_node_lost = is_node_lost or all(other.id != offer.id for other in await cluster.offers())
    agent.dismiss()
    if cluster.fault:
        return None
    if is_node_lost:
        agent.is_node_lost = True
        how = "fell silent" if agent.fell_silent else "went down"
        message = f"node {offer.host} ({offer.address}) is lost: it {how}"
        rank = min(agent.ranks, default=None)
        advice = "Check the machine and its link. retry.node_losses lets a job go on by itself."
        return Failure("node_lost", message, -math.inf, rank, blame=Blame.LOST, advice=advice)
    message = f"the agent on {offer.host} {'fell silent' if agent.fell_silent else 'died'}"
    return Failure("actor_lost", message, noticed, blame=Blame.LOST, advice=ACTOR_ADVICE, node=offer.name)
