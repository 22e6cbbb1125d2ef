"""Reserving a whole gang, or saying why that cannot be."""

import asyncio
import time
from collections.abc import Callable, Sequence

from ranklaunch.cluster.interface import Cluster, Reservation
from ranklaunch.errors import LaunchError
from ranklaunch.plan import placement
from ranklaunch.plan.placement import Bundle, Offer
from ranklaunch.spec.model import JobSpec

_QUIET_SECONDS = 3  # before the user is told that we wait
_REMEDY = "Ask for less in resources, or add nodes."


class PlacementError(LaunchError):
    kind = "placement"


class NoReplacement(LaunchError):
    kind = "node_lost"


async def reserve(
    spec: JobSpec,
    bundles_among: Callable[[Sequence[Offer]], list[Bundle]],
    cluster: Cluster,
    may_wait_for_nodes: bool,
    tell: Callable[[str], None],
) -> tuple[Reservation, list[Offer]]:
    started, limit = time.monotonic(), spec.timeouts.placement
    gang, told = None, False
    reserved: list[Bundle] = []
    try:
        while True:
            offers = await cluster.offers(seek_lost_nodes=told and not gang)
            fitting = placement.placeable(wanted := bundles_among(offers))
            possible = wanted[:fitting] if fitting >= (spec.resources.min_nodes or len(wanted)) else []
            if not possible and not may_wait_for_nodes:
                shortfall = placement.shortfall(wanted, offers)
                raise PlacementError(f"the gang can never fit: {shortfall}. {_REMEDY}")
            if possible != reserved:
                if gang:
                    await gang.release()
                gang, reserved = await cluster.reserve(possible) if possible else None, possible
            if gang and await gang.is_placed(within=1):
                tell(f"reserved {sum(bundle.ranks for bundle in reserved)} rank(s); starting their actors")
                offers, placed, gang = await cluster.offers(), gang, None  # a node may have come meanwhile
                return placed, offers
            if not gang:
                await asyncio.sleep(1)
            nodes = "the nodes" if cluster.target.nodes_may_come else "a replacement node"
            what = "other jobs to free their resources" if gang else nodes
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
