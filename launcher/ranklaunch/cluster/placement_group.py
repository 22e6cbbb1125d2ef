"""A reservation on Ray: a bundle for each node, which holds its agent and an actor for each rank."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ranklaunch.background import every, in_background
from ranklaunch.cluster import actors
from ranklaunch.cluster.bundle import code_archive
from ranklaunch.cluster.interface import ActorNeverCame, NodeActors
from ranklaunch.errors import LaunchError
from ranklaunch.plan.placement import Bundle, Offer
from ranklaunch.wire.messages import Problem

ray.cloudpickle.register_pickle_by_value(actors)
_AgentActor, _RankActor = ray.remote(actors.AgentActor), ray.remote(actors.RankActor)
_START_SECONDS = 120


class PlacementGroup:
    def __init__(self, bundles: Sequence[Bundle], ask: Callable[[Callable[[], Any]], Awaitable[Any]]) -> None:
        """`ask` is the cluster's."""
        self._ask, self._bundles = ask, bundles
        # Before 2.49, Ray ignores the labels. A node's own resource still ties a table's server to it.
        own = {node["NodeID"]: f"node:{node['NodeManagerAddress']}" for node in ray.nodes()}
        self._group = ray.util.placement_group(
            [
                {name: round(amount * b.ranks, 4) for name, amount in b.per_rank.items()}
                | ({own[b.candidates[0]]: 0.0001} if len(b.candidates) == 1 else {})
                for b in bundles
            ],
            strategy="STRICT_SPREAD",
            bundle_label_selector=[{"ray.io/node-id": f"in({','.join(b.candidates)})"} for b in bundles],
        )

    async def is_placed(self, within: float) -> bool:
        # Not `ready()`, which would start a worker process only to answer.
        return bool(await self._ask(lambda: self._group.wait(within)))

    async def start_actors(self, offers: Sequence[Offer]) -> list[NodeActors]:
        table = await self._ask(lambda: ray.util.placement_group_table(self._group))
        by_id = {offer.id: offer for offer in offers}
        placed = [by_id[table["bundles_to_node_id"][index]] for index in range(len(self._bundles))]
        handles = await self._ask(lambda: [self._make_actors(index) for index in range(len(placed))])
        archive = await self._ask(lambda: ray.put(code_archive()))
        return await every(
            self._start(offer, archive, *own) for offer, own in zip(placed, handles, strict=True)
        )

    async def release(self) -> None:
        with contextlib.suppress(LaunchError):  # a dead Ray holds nothing
            await self._ask(lambda: ray.util.remove_placement_group(self._group))

    def _make_actors(self, index: int) -> list[Any]:
        """The agent comes first."""
        bundle, place = self._bundles[index], PlacementGroupSchedulingStrategy(self._group, index)
        shares = dict(bundle.per_rank)
        cpus, gpus = shares.pop("CPU"), shares.pop("GPU", 0)
        rank = _RankActor.options(num_cpus=cpus, num_gpus=gpus, resources=shares, scheduling_strategy=place)
        agent = _AgentActor.options(num_cpus=0, scheduling_strategy=place)
        return [agent.remote(), *(rank.remote() for _ in range(bundle.ranks))]

    async def _start(self, offer: Offer, archive: Any, agent: Any, *ranks: Any) -> NodeActors:
        def join() -> list[Any] | Exception:
            try:
                scratch = ray.get(agent.open.remote(archive), timeout=_START_SECONDS)
                calls = [(rank.join.remote(scratch, n), rank.serve.remote()) for n, rank in enumerate(ranks)]
                return list(ray.get([joining for joining, _ in calls], timeout=_START_SECONDS))
            except ray.exceptions.RayTaskError as error:
                return Problem.of(error.cause).error(f"on {offer.host}: ")
            except (ray.exceptions.RayActorError, ray.exceptions.GetTimeoutError):
                return ActorNeverCame(f"an actor on {offer.host} was lost while it started")

        def kill() -> None:
            with contextlib.suppress(Exception):  # Ray itself is gone, and the actors with it
                for actor in (*ranks, agent):
                    ray.kill(actor)

        if isinstance(joined := await self._ask(join), Exception):
            raise joined
        return NodeActors(
            offer,
            is_local=offer.id == ray.get_runtime_context().get_node_id(),
            send=lambda request: agent.answer.remote(request).future(),
            kill=lambda: in_background(kill),
            rank_pids=[pid for pid, _ in joined],
            assigned_cards={
                kind: [str(n) for _, own in joined for n in own.get(kind, [])] for kind in ("NPU", "GPU")
            },
        )
