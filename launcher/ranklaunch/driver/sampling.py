"""Asking each node now and then what its ranks use. Nothing but the views depends on the answers."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence

from ranklaunch.background import every
from ranklaunch.cluster.member import Member
from ranklaunch.driver.recorder import Recorder
from ranklaunch.driver.site import Site
from ranklaunch.errors import LaunchError

_PROCESS_SECONDS = 2.0
_CARD_SECONDS = 5.0  # a vendor's tool costs more than reading /proc
_NODES_A_SECOND = 16  # each answer costs the driver a Ray call, so a large gang is asked less often


async def sample_usage(site: Site, recorder: Recorder) -> None:
    """Until it is cancelled, or every node is lost. A lost node is for its link to report."""
    plan, rows = site.plan, recorder.status["ranks"]
    least_seconds = len(plan.nodes) / _NODES_A_SECOND

    async def processes(leader: Member, ranks: Sequence[int]) -> None:
        while True:
            await asyncio.sleep(max(_PROCESS_SECONDS, least_seconds))
            pids = {rank: rows[rank]["pid"] for rank in ranks if rows[rank]["pid"]}
            with contextlib.suppress(LaunchError):
                found = await leader.call("process_usage", list(pids.values()))
                for rank, pid in pids.items():
                    recorder.rank_uses(rank, found.get(pid, {}))

    async def cards(leader: Member, ranks: Sequence[int]) -> None:
        env = dict(plan.nodes[plan.ranks[ranks[0]].node].env)
        while True:
            await asyncio.sleep(max(_CARD_SECONDS, least_seconds))
            with contextlib.suppress(LaunchError):
                found = await leader.call("card_usage", plan.device, env)
                for rank in ranks:
                    unknown = dict.fromkeys(("card_percent", "card_memory_bytes"))
                    recorder.rank_uses(rank, found.get(plan.ranks[rank].card, unknown))

    async def node(index: int, ranks: Sequence[int]) -> None:
        meters = [processes] if plan.device == "cpu" else [processes, cards]
        try:
            await every(meter(site.nodes[index].leader, ranks) for meter in meters)
        except Exception as error:  # no fault of a meter is worth the job
            recorder.diagnose(f"no more usage figures from {plan.nodes[index].host}: {error!r}")

    await every(
        node(index, [rank.rank for rank in ranks]) for index, ranks in enumerate(plan.ranks_by_node())
    )
