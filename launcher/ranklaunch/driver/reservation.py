"""Reserving a whole gang, or saying why that cannot be."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ranklaunch.cluster.connection import Cluster
from ranklaunch.errors import LaunchError
from ranklaunch.plan import placement
from ranklaunch.plan.placement import Bundle, Offer
from ranklaunch.plan.ranktable import RankTable
from ranklaunch.spec.model import Device, JobSpec

if TYPE_CHECKING:
    from ranklaunch.cluster.gang import Gang

_QUIET_SECONDS = 3  # before the user is told that we wait
_REMEDY = "Ask for less in resources, or add nodes."


class PlacementError(LaunchError):
    kind = "placement"


class NoReplacement(LaunchError):
    kind = "node_lost"


@dataclass(frozen=True)
class Demand:
    spec: JobSpec
    device: Device
    counts: Sequence[int]
    table: RankTable | None

    def bundles(self, offers: Sequence[Offer]) -> tuple[list[Bundle], list[Bundle]]:
        """All that is wanted, and what can be placed: nothing, unless `min_nodes` allows fewer."""
        wanted = placement.bundles(self.spec, self.device, self.counts, offers, self.table)
        fitting = placement.placeable(wanted)
        return wanted, wanted[:fitting] if fitting >= (self.spec.resources.min_nodes or len(wanted)) else []


async def reserve(
    demand: Demand, cluster: Cluster, may_wait_for_nodes: bool, tell: Callable[[str], None]
) -> tuple[Gang, list[Offer]]:
    started, limit = time.monotonic(), demand.spec.timeouts.placement
    gang, told = None, False
    reserved: list[Bundle] = []
    try:
        while True:
            offers = await cluster.offers()
            wanted, possible = demand.bundles(offers)
            if not possible and not may_wait_for_nodes:
                raise PlacementError(
                    f"the gang can never fit: {placement.shortfall(wanted, offers)}. {_REMEDY}"
                )
            if possible != reserved:
                if gang:
                    await gang.release()
                gang, reserved = await cluster.reserve(possible) if possible else None, possible
            if gang and await gang.is_placed(within=1):
                placed, gang = gang, None
                return placed, offers
            if not gang:
                cluster.look_for_replacements()
                await asyncio.sleep(1)
            what = (
                "other jobs to free their resources"
                if gang
                else "a replacement node"
                if not cluster.target.nodes_may_come
                else "the nodes"
            )
            if time.monotonic() - started > limit:
                shortfall = placement.shortfall(wanted, offers)
                error = PlacementError if gang else NoReplacement
                raise error(f"waited {limit:g} s (timeouts.placement) for {what}: {shortfall}. {_REMEDY}")
            if not told and (not gang or time.monotonic() - started > _QUIET_SECONDS):
                told = True
                tell(f"waiting up to {limit:g} s for {what}")
    finally:
        if gang:
            await gang.release()
