"""Which kind of device a job gets, and whether its gang can fit on the nodes there are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ranklaunch.errors import InputError
from ranklaunch.plan.cards import MASK_VARIABLE
from ranklaunch.plan.ranktable import RankTable
from ranklaunch.spec.model import Device, JobSpec

CARD_RESOURCE = {"ascend": "NPU", "gpu": "GPU"}
# Without `cpus_per_rank`, ranks may outnumber cores. A node that offers no CPU still gets none.
TOKEN_CPUS = 0.01


class NodeName(NamedTuple):
    """Unlike its id in Ray, this outlasts a reboot."""

    host: str
    address: str


@dataclass(frozen=True)
class Offer:
    """A node of the cluster, with all that it has, free or not."""

    id: str
    host: str
    address: str
    resources: Mapping[str, float]

    @property
    def name(self) -> NodeName:
        return NodeName(self.host, self.address)


@dataclass(frozen=True)
class Bundle:
    """The ranks of one node, and the nodes that could hold them."""

    ranks: int
    per_rank: Mapping[str, float]
    candidates: tuple[str, ...]


def choose_device(spec: JobSpec, offers: Sequence[Offer], table: RankTable | None) -> tuple[Device, str]:
    """The device, and why."""
    if spec.resources.device != "auto":
        return spec.resources.device, "as the spec asks"
    if table:
        return "ascend", "a rank table is given"

    def found(device: str) -> bool:
        hidden = spec.env.get(MASK_VARIABLE[device]) in ("", "-1")
        return not hidden and any(offer.resources.get(CARD_RESOURCE[device]) for offer in offers)

    if found("ascend"):
        return "ascend", "Ascend cards were found"
    if found("gpu"):
        return "gpu", "GPUs were found, and no Ascend card"
    unused = ", so resources.devices chooses nothing" if spec.resources.devices else ""
    return "cpu", f"no Ascend card or GPU was found{unused}"


def ranks_by_node(spec: JobSpec, table: RankTable | None, default_nodes: int) -> list[int]:
    resources = spec.resources
    if table is None:
        return [resources.ranks_on_each_node] * (resources.nodes or default_nodes)
    counts = [len(server.devices) for server in table.servers]
    if resources.nodes not in (None, len(counts)) or (
        resources.ranks_per_node and {*counts} != {resources.ranks_per_node}
    ):
        raise InputError(
            f"the rank table has {len(counts)} server(s) with {', '.join(map(str, counts))} ranks, which is "
            "not what resources.nodes and resources.ranks_per_node say. Remove these two: the table "
            "decides."
        )
    return counts


def bundles(
    spec: JobSpec, device: Device, counts: Sequence[int], offers: Sequence[Offer], table: RankTable | None
) -> list[Bundle]:
    per_rank = {"CPU": spec.resources.cpus_per_rank or TOKEN_CPUS}
    if device != "cpu":
        per_rank[CARD_RESOURCE[device]] = 1

    def large_enough(among: Iterable[Offer], count: int) -> tuple[str, ...]:
        needs = [(name, round(amount * count, 4)) for name, amount in per_rank.items()]
        return tuple(o.id for o in among if all(o.resources.get(name, 0) >= need for name, need in needs))

    anywhere = {count: large_enough(offers, count) for count in set(counts)}
    with_name: defaultdict[str, list[int]] = defaultdict(list)
    for position, offer in enumerate(offers):
        for name in (offer.host, offer.address):
            with_name[name].append(position)
    made = []
    for index, count in enumerate(counts):
        names = {table.servers[index].server_id, *table.servers[index].names} if table else set()
        named = [offers[i] for i in sorted({position for name in names for position in with_name[name]})]
        made.append(Bundle(count, per_rank, large_enough(named, count) if named else anywhere[count]))
    return made


def placeable(wanted: Sequence[Bundle]) -> int:
    """How many of the bundles can have a node of their own."""
    used: set[str] = set()
    untried: dict[int, Iterator[str]] = {}  # bundles that share their candidates go through them once
    for bundle in sorted(wanted, key=lambda bundle: len(bundle.candidates)):
        candidates = untried.setdefault(id(bundle.candidates), iter(bundle.candidates))
        if (node := next((node for node in candidates if node not in used), None)) is not None:
            used.add(node)
    return len(used)


def shortfall(wanted: Sequence[Bundle], offers: Sequence[Offer]) -> str:
    largest = max(wanted, key=lambda bundle: bundle.ranks)
    names = [name for name, amount in largest.per_rank.items() if amount != TOKEN_CPUS]
    needs = " and ".join(f"{largest.per_rank[name] * largest.ranks:g} {name}" for name in names)
    listed = [
        f"{offer.host} has "
        + " and ".join(f"{offer.resources.get(name, 0):g} {name}" for name in names or ["CPU"])
        for offer in offers[:16]
    ]
    return (
        f"wanted {len(wanted)} node(s) with {needs or f'{largest.ranks} rank(s)'} each; "
        f"available: {len(offers)} node(s) ({'; '.join(listed)})"
    )
