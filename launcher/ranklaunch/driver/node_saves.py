"""Saves that are due by time: ordering them from the ranks, and using those that stay on the nodes.

With `checkpoints.every: auto` most stay there, and serve a restart after a rank's fault. The run folder gets
one now and then, and the newest when the run ends.
"""

import math
import time
from pathlib import Path

from ranklaunch.background import every
from ranklaunch.control import events as ev
from ranklaunch.control.retention import seconds_between_stores
from ranklaunch.driver.collector import Collector
from ranklaunch.driver.worker_group import WorkerGroup
from ranklaunch.wire import requests as rq
from ranklaunch.wire.events import CheckpointStaged
from ranklaunch_worker.protocol import saves_folder


class NodeSaves:
    """For one attempt."""

    def __init__(self, attempt: int, group: WorkerGroup, collector: Collector) -> None:
        self._attempt, self._group, self._collector = attempt, group, collector
        self._ordered_store_at = -math.inf

    def order_for(self, step: int, is_storing: bool) -> rq.SaveAt:
        """`is_storing` says that an earlier one is still on its way to the run folder."""
        if self._group.spec.checkpoints.every not in (None, "auto"):
            return rq.SaveAt(step, in_run_folder=True)
        self._group.has_saves = True
        waited = time.monotonic() - self._ordered_store_at
        is_due = not is_storing and waited >= seconds_between_stores(self._collector.last_size)
        if is_due:
            self._ordered_store_at = time.monotonic()
        return rq.SaveAt(step, in_run_folder=is_due)

    async def choose(self, stored_step: int, before: float) -> tuple[int, dict[int, str]] | None:
        """The step and each rank's folder of the newest whole one, unless the run folder's is newer."""
        if not self._group.has_saves:
            return None
        agents, plan = self._group.agents, self._group.plan
        common = set.intersection(*await every(agent.ask(rq.ListSaves(agent.ranks)) for agent in agents))
        step = max((step for step in common if stored_step <= step < before), default=None)
        await every(agent.ask(rq.KeepOnlySave(agent.ranks, step)) for agent in agents)
        if step is None:
            return None
        homes = {
            rank.rank: saves_folder(Path(plan.nodes[rank.node].scratch), rank.rank) for rank in plan.ranks
        }
        return step, {rank: str(home / str(step)) for rank, home in homes.items()}

    async def store_the_newest(self, stored_step: int, before: float) -> None:
        if not (chosen := await self.choose(stored_step + 1, before)):
            return
        step, folders = chosen

        async def fetch(node: int, rank: int) -> None:
            agent = self._group.agents[node]
            files = await agent.ask(rq.DescribeFolder(folders[rank]))
            staged = CheckpointStaged(self._attempt, rank, step, folders[rank], files, is_part=True)
            await self._collector.receive(agent, staged)

        await every(fetch(rank.node, rank.rank) for rank in self._group.plan.ranks)
        await self._collector.commit(ev.Commit(step))
