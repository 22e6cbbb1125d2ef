"""From nodes and their chosen cards to ranks and a rank table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ranklaunch.errors import LaunchError
from ranklaunch.frameworks import framework_of
from ranklaunch.plan import ranktable
from ranklaunch.plan.cards import share_cpus
from ranklaunch.plan.ranktable import RankTable, Server
from ranklaunch.spec.model import Device, JobSpec
from ranklaunch.wire.cards import Card


@dataclass(frozen=True)
class Node:
    host: str
    address: str
    ranks: int
    cpus: Sequence[int]
    env: Mapping[str, str]  # as `setup` left it
    python: str
    python_folder: str
    workdir: str
    scratch: str
    cards: Mapping[str, Card] = field(default_factory=dict)  # the job's, in mask order
    card_addresses: Mapping[int, str] = field(default_factory=dict)  # by physical id
    inputs: Mapping[str, str] = field(default_factory=dict)  # local paths, once staged
    after: tuple[str, str] = ("<after.dir>", "<after.file>")  # likewise


@dataclass(frozen=True)
class Rank:
    rank: int
    node: int
    local_rank: int
    device_id: int  # the position in the mask
    card: int  # the physical id; on CPU, the local rank
    cpus: tuple[int, ...] = ()


@dataclass(frozen=True)
class Plan:
    device: Device
    nodes: Sequence[Node]
    ranks: Sequence[Rank]
    table: str | None
    warnings: Sequence[str]

    def address_of(self, node: int) -> str:
        """At which the ranks reach it."""
        return self.nodes[node].address if len(self.nodes) > 1 else "127.0.0.1"

    def ranks_by_node(self) -> list[list[Rank]]:
        grouped: list[list[Rank]] = [[] for _ in self.nodes]
        for rank in self.ranks:
            grouped[rank.node].append(rank)
        return grouped


def wants_table(spec: JobSpec) -> bool:
    """Whether one is generated on Ascend, if none is given."""
    return spec.ascend.rank_table == "auto" and framework_of(spec).needs_rank_table


def needs_addresses(node: Node, several_nodes: bool) -> bool:
    """Within one server HCCL does without them, unless it is told to use the cards' network there too."""
    is_first_910 = any(ranktable.needs_addresses(card["chip"]) for card in node.cards.values())
    return several_nodes or is_first_910 or node.env.get("HCCL_INTRA_ROCE_ENABLE") == "1"


def check_addresses(spec: JobSpec, node: Node) -> None:
    for card in (card["physical"] for card in node.cards.values()):
        if card not in node.card_addresses:
            raise LaunchError(
                f"card {card} on {node.host} has no address: {spec.ascend.hccn_conf} has no line "
                f"address_{card}=, and hccn_tool gave none. Set one with `hccn_tool -i {card} -ip "
                "-s address IP netmask MASK`, name the right file in ascend.hccn_conf, or set "
                "ascend.rank_table: none."
            )


def cpu_shares(spec: JobSpec, device: Device, node: Node) -> list[tuple[int, ...]]:
    """For each of its cards; empty for one that is not bound."""
    is_bound = device == "ascend" and spec.ascend.bind_cpus
    return (
        share_cpus(list(node.cards.values()), node.cpus)
        if is_bound
        else [()] * max(node.ranks, len(node.cards))
    )


def bind(spec: JobSpec, device: Device, nodes: Sequence[Node], table: RankTable | None = None) -> Plan:
    """Ranks are consecutive on each node. Given a table, `nodes` are in the order of its servers."""
    ranks: list[Rank] = []
    for index, node in enumerate(nodes):
        cards = list(node.cards.values())
        physical = [card["physical"] for card in cards] or list(range(node.ranks))
        in_rank_order = [entry.device_id for entry in table.servers[index].devices] if table else physical
        shares = cpu_shares(spec, device, node)
        for local_rank, card in enumerate(in_rank_order):
            position = physical.index(card)
            ranks.append(Rank(len(ranks), index, local_rank, position, card, shares[position]))
    warnings = []
    if device == "ascend":
        chip = next(iter(nodes[0].cards.values()))["chip"]
        layout = {
            name: [card["physical"] for card in node.cards.values()] for name, node in _by_name(nodes).items()
        }
        warnings += ranktable.check_layout(chip, layout)
        if table is None and wants_table(spec):
            table = _generated_table(spec, nodes, ranks)
    if device != "cpu" and table is None and len({node.host for node in nodes}) < len(nodes):
        warnings.append("nodes share a host name, by which MindSpore counts local ranks. Give each its own.")
    return Plan(device, nodes, ranks, table.for_ranks() if table else None, warnings)


def match_servers(table: RankTable, nodes: Sequence[Node]) -> list[int]:
    """For each server of the table, the index of the node that it describes."""
    with_card: defaultdict[str, list[int]] = defaultdict(list)
    with_name: defaultdict[str, list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        for address in node.card_addresses.values():
            with_card[address].append(index)
        for name in (node.host, node.address):
            with_name[name].append(index)
    matched: list[int] = []
    taken: set[int] = set()

    def open_nodes(server: Server, found: Iterable[list[int]]) -> list[int]:
        return [i for each in found for i in each if i not in taken and nodes[i].ranks == len(server.devices)]

    for server in table.servers:
        by_cards = open_nodes(server, (with_card[device.address] for device in server.devices))
        by_name = open_nodes(server, (with_name[name] for name in (server.server_id, *server.names)))
        if not (candidates := by_cards or by_name or ([0] if len(nodes) == 1 else [])):
            known = ", ".join(f"{node.host} ({node.address})" for node in nodes)
            raise LaunchError(
                f"server {server.server_id} of the rank table is none of the nodes: {known}. Make its "
                "server_id a node's address or host name, or its device_ip values those of the cards."
            )
        matched.append(min(candidates))
        taken.add(matched[-1])
    return matched


def _by_name(nodes: Sequence[Node]) -> dict[str, Node]:
    distinct = len({node.host for node in nodes}) == len(nodes)
    return {node.host if distinct else f"{node.host} (node {i})": node for i, node in enumerate(nodes)}


def _generated_table(spec: JobSpec, nodes: Sequence[Node], ranks: Sequence[Rank]) -> RankTable:
    devices: list[list[ranktable.Device]] = [[] for _ in nodes]
    is_addressed = needs_addresses(nodes[0], len(nodes) > 1) or all(
        rank.card in nodes[0].card_addresses for rank in ranks
    )
    for node in nodes if is_addressed else ():
        check_addresses(spec, node)
    for rank in ranks:
        node = nodes[rank.node]
        card = list(node.cards.values())[rank.device_id]
        address = node.card_addresses[rank.card] if is_addressed else ""
        devices[rank.node].append(ranktable.Device(rank.card, rank.rank, address, card["super_device_id"]))
    distinct = len({node.address for node in nodes}) == len(nodes)
    pods = [next(iter(node.cards.values()))["super_pod_id"] for node in nodes]
    in_super_pods = len(nodes) > 1 and all(pods)
    servers = [
        Server(
            server_id=node.address if distinct else f"{node.address}-{index:04}",
            devices=tuple(devices[index]),
            names=(node.address,),
            super_pod_id=pods[index] if in_super_pods else None,
        )
        for index, node in enumerate(nodes)
    ]
    return ranktable.make_table(servers, "1.2" if in_super_pods else "1.0")
