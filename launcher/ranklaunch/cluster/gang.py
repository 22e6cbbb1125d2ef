"""A reserved gang: one actor for each rank, grouped by node."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ranklaunch.background import in_background
from ranklaunch.cluster import actor
from ranklaunch.cluster.bundle import code_archive
from ranklaunch.cluster.member import Member, MemberLost
from ranklaunch.errors import LaunchError
from ranklaunch.plan.placement import Bundle, Offer

ray.cloudpickle.register_pickle_by_value(actor)
_RankActor = ray.remote(actor.RankActor)


@dataclass
class GangNode:
    offer: Offer
    is_local: bool  # the driver's own
    members: list[Member]
    assigned_cards: dict[str, list[str]]  # by Ray's name for the resource

    @property
    def leader(self) -> Member:
        return self.members[0]


class Gang:
    def __init__(self, bundles: Sequence[Bundle], ask: Callable[[Callable[[], Any]], Awaitable[Any]]) -> None:
        """`ask` is the cluster's."""
        self._ask = ask
        self.nodes: list[GangNode] = []
        self.size = sum(bundle.ranks for bundle in bundles)
        self._bundles = bundles
        self._members: list[list[Member]] = []
        self._group = ray.util.placement_group(
            [{name: round(amount * b.ranks, 4) for name, amount in b.per_rank.items()} for b in bundles],
            strategy="STRICT_SPREAD",
            bundle_label_selector=[{"ray.io/node-id": f"in({','.join(b.candidates)})"} for b in bundles],
        )

    @property
    def members(self) -> list[Member]:
        return [member for members in self._members for member in members]

    async def is_placed(self, within: float) -> bool:
        # Not `ready()`, which would start a worker process only to answer.
        return bool(await self._ask(lambda: self._group.wait(within)))

    async def start_actors(self, offers: Sequence[Offer]) -> None:
        table = await self._ask(lambda: ray.util.placement_group_table(self._group))
        by_id = {offer.id: offer for offer in offers}
        for index, handles in enumerate(await self._ask(self._make_actors)):
            offer = by_id[table["bundles_to_node_id"][index]]
            self._members.append([_member(handle, offer) for handle in handles])
        archive = await self._ask(lambda: ray.put(code_archive()))
        own_node = ray.get_runtime_context().get_node_id()
        opened = iter(await asyncio.gather(*(member.open(archive) for member in self.members)))
        for members in self._members:
            cards = [next(opened)["cards"] for _ in members]
            assigned = {name: [str(i) for one in cards for i in one.get(name, [])] for name in ("NPU", "GPU")}
            self.nodes.append(GangNode(members[0].offer, members[0].offer.id == own_node, members, assigned))

    async def release(self) -> None:
        async def close(member: Member) -> None:
            with contextlib.suppress(MemberLost, LaunchError, asyncio.TimeoutError):
                if member.is_open:
                    await asyncio.wait_for(member.call("close"), 10)
            member.dismiss()

        await asyncio.gather(*map(close, self.members))
        with contextlib.suppress(LaunchError):  # a dead Ray holds nothing
            await self._ask(lambda: ray.util.remove_placement_group(self._group))

    def _make_actors(self) -> list[list[Any]]:
        made = []
        for index, bundle in enumerate(self._bundles):
            shares = dict(bundle.per_rank)
            options: dict[str, Any] = {"num_cpus": shares.pop("CPU"), "num_gpus": shares.pop("GPU", 0)}
            options |= {
                "resources": shares,
                "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, index),
            }
            made.append([_RankActor.options(**options).remote() for _ in range(bundle.ranks)])
        return made


def _member(handle: Any, offer: Offer) -> Member:
    def kill() -> None:
        with contextlib.suppress(Exception):  # Ray itself is gone, and the actor with it
            ray.kill(handle)

    return Member(handle, offer, kill=lambda: in_background(kill), ray_error=ray.exceptions.RayError)
