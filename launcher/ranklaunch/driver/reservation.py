"""Reserving a whole gang, or saying why that cannot be."""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ranklaunch.cluster.interface import Cluster, Reservation
from ranklaunch.errors import LaunchError
from ranklaunch.plan import placement
from ranklaunch.plan.placement import Bundle, NodeName, Offer
from ranklaunch.spec.model import JobSpec

_QUIET_SECONDS = 3  # before the user is told that we wait
_BUSY_SECONDS = 10  # for a node that the job can do without, while other jobs hold it
_LATE_SPARE_SECONDS = 60  # on a cluster that is still starting
_REMEDY = "Ask for less in resources, or add nodes."


class PlacementError(LaunchError):
    kind = "placement"


class NoReplacement(LaunchError):
    kind = "node_lost"


@dataclass(frozen=True)
class Wish:
    bundles_among: Callable[[Sequence[Offer]], list[Bundle]]  # the spares' come last
    nodes: int  # without the spares
    excluded: Collection[NodeName]  # they serve only if no other node comes in half the time
    is_first: bool


async def reserve(
    spec: JobSpec, wish: Wish, cluster: Cluster, tell: Callable[[str], None]
) -> tuple[Reservation, list[Offer]]:
    started, limit = time.monotonic(), spec.timeouts.placement
    is_starting = wish.is_first and cluster.target.nodes_may_come
    fewest = spec.resources.min_nodes or wish.nodes
    gang, told, busy_nodes, asked_at, fitted_at = None, False, 0, started, None
    reserved: list[Bundle] = []
    try:
        while True:
            now = time.monotonic()
            shunned = wish.excluded if now - started < limit / 2 else ()
            offers = [o for o in await cluster.offers(told and not gang) if o.name not in shunned]
            fitting = placement.placeable(wanted := wish.bundles_among(offers))
            if fitting < fewest and wish.is_first and not (is_starting or shunned):
                shortfall = placement.shortfall(wanted[: wish.nodes], offers)
                raise PlacementError(f"the gang can never fit: {shortfall}. {_REMEDY}")
            if gang and now - asked_at > min(_BUSY_SECONDS, limit / 4):
                busy_nodes, asked_at = busy_nodes + 1, now
            count = max(fitting - busy_nodes, min(fitting, wish.nodes if wish.is_first else fewest))
            possible = wanted[:count] if fitting >= fewest else []
            if possible and is_starting and fitting + len(shunned) < len(wanted) > wish.nodes:
                fitted_at = fitted_at or now
                if now - fitted_at < _LATE_SPARE_SECONDS and now - started < limit / 2:
                    possible = []
            if possible != reserved:
                if gang:
                    await gang.release()
                gang, reserved, asked_at = (
                    await cluster.reserve(possible) if possible else None,
                    possible,
                    now,
                )
            if gang and await gang.is_placed(within=1):
                tell(
                    f"reserved {sum(b.ranks for b in reserved[: wish.nodes])} rank(s); starting their actors"
                )
                offers, placed, gang = await cluster.offers(), gang, None  # a node may have come meanwhile
                return placed, offers
            if not gang:
                await asyncio.sleep(1)
            nodes = "the nodes" if cluster.target.nodes_may_come else "a replacement node"
            what = "other jobs to free their resources" if gang else nodes
            if time.monotonic() - started > limit:
                shortfall = placement.shortfall(wanted[: wish.nodes], offers)
                error = PlacementError if gang else NoReplacement
                raise error(f"waited {limit:g} s (timeouts.placement) for {what}: {shortfall}. {_REMEDY}")
            if not told and (not gang or time.monotonic() - started > _QUIET_SECONDS):
                told = True
                tell(f"waiting up to {limit:g} s for {what}")
    finally:
        if gang:
            await gang.release()


async def is_free(bundles: Sequence[Bundle], cluster: Cluster) -> bool:
    if placement.placeable(bundles) < len(bundles):
        return False
    trial = await cluster.reserve(bundles)
    try:
        return await trial.is_placed(within=2)
    finally:
        await trial.release()
