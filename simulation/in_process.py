"""A cluster without Ray: its agents and supervisors live in this process."""

from __future__ import annotations

import asyncio
import os
import pickle
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ranklaunch.agent.agent import Agent
from ranklaunch.agent.host.host import Host
from ranklaunch.agent.ranks.supervisor import Supervisor
from ranklaunch.cluster.bundle import unpack_code
from ranklaunch.cluster.interface import Cluster, NodeActors, Reservation, Target
from ranklaunch.plan.placement import Bundle, Offer
from ranklaunch.wire.messages import Request


class InProcessCluster(Cluster):
    """It is its own reservation. The first node is the driver's."""

    agents_loop: asyncio.AbstractEventLoop | None = None  # by default, the driver's

    def __init__(self, target: Target, nodes: Sequence[Offer] = ()) -> None:
        super().__init__(target)
        self.nodes = list(nodes) or [Offer("0", "localhost", "127.0.0.1", {"CPU": 1 << 10})]

    async def offers(self, seek_lost_nodes: bool = False) -> list[Offer]:
        return list(self.nodes)

    async def reserve(self, bundles: Sequence[Bundle]) -> Reservation:
        self._bundles = bundles
        return self

    async def is_placed(self, within: float) -> bool:
        return True

    async def start_actors(self, offers: Sequence[Offer]) -> list[NodeActors]:
        candidates = {id(bundle.candidates): bundle.candidates for bundle in self._bundles}
        allowed = {node for shared in candidates.values() for node in shared}
        places = zip(self._bundles, (offer for offer in offers if offer.id in allowed), strict=False)
        return [self._start(offer, bundle.ranks) for bundle, offer in places]

    async def release(self) -> None:
        pass

    def make_agent(self, offer: Offer, ranks: int) -> Agent:
        unpack_code(scratch := Path(tempfile.mkdtemp(prefix="ranklaunch-")).resolve())
        agent = Agent(Host(scratch))
        for local_rank in range(ranks):
            agent.actors.add(local_rank, Supervisor(agent.hear))
        return agent

    async def carry(self, offer: Offer, agent: Agent, request: Request[Any]) -> Any:
        """Stands in for Ray's transport."""
        return pickle.loads(pickle.dumps(await agent.answer(pickle.loads(pickle.dumps(request)))))

    def _start(self, offer: Offer, ranks: int) -> NodeActors:
        agent, loop = self.make_agent(offer, ranks), self.agents_loop or asyncio.get_running_loop()
        return NodeActors(
            offer,
            is_local=offer is self.nodes[0],
            send=lambda request: asyncio.run_coroutine_threadsafe(self.carry(offer, agent, request), loop),
            kill=lambda: None,
            rank_pids=[os.getpid()] * ranks,
        )
