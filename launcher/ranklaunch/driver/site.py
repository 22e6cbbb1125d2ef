"""A gang made ready for a job: reserved, set up, holding its cards, and bound to ranks.

It outlives attempts, so a restart costs only the training processes.
"""

from __future__ import annotations

import random
import sys
import tempfile
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any, BinaryIO

from ranklaunch.background import every
from ranklaunch.cluster.connection import Cluster
from ranklaunch.cluster.member import Member
from ranklaunch.driver import reservation, tables
from ranklaunch.driver.code import Code, ship
from ranklaunch.driver.inputs import Inputs
from ranklaunch.driver.links import Links, Listener
from ranklaunch.driver.standbys import Standbys
from ranklaunch.errors import LaunchError
from ranklaunch.node.orders import SetupOrder
from ranklaunch.plan import binding, cards, environment, placement
from ranklaunch.plan.binding import Node, Plan
from ranklaunch.plan.ranktable import RankTable
from ranklaunch.spec.model import Device, JobSpec

if TYPE_CHECKING:
    from ranklaunch.cluster.gang import Gang, GangNode

_SETUP_SECONDS = 900.0


class Site:
    plan: Plan
    device: Device

    def __init__(self, spec: JobSpec, cluster: Cluster, listener: Listener) -> None:
        self._spec, self._cluster, self._listener = spec, cluster, listener
        self.code = Code(spec)
        self.links = Links(cluster, listener)
        self.standbys = Standbys(spec, listener.tell)
        self.nodes: list[GangNode] = []
        self.members: list[Member] = []  # by rank, once assembled
        self.facts: dict[Member, dict[str, Any]] = {}
        self.clock_lead: dict[str, float] = {}  # by node id: how far its clock is ahead of the driver's
        self.table: RankTable | None = None
        self.wanted_ranks = 0
        self._told: set[str] = set()
        self._gang: Gang | None = None
        self._inputs = Inputs(spec, cluster.users_environment | spec.env, listener.tell)

    @property
    def is_ready(self) -> bool:
        has_all = bool(self.members) and not any(member.is_lost for member in self.members)
        return has_all and self._cluster.is_open

    async def assemble(self, previous_device: Device | None = None, stages_inputs: bool = True) -> None:
        """`previous_device` is that of the job's earlier gang, whose nodes may have been lost."""
        await self.reserve(previous_device)
        prepared = await self.prepare(self.nodes)
        if self.table:
            order = binding.match_servers(
                self.table, await every(map(self.with_all_addresses, self.nodes, prepared))
            )
            self.nodes, prepared = [self.nodes[i] for i in order], [prepared[i] for i in order]
        if self.device != "cpu":
            prepared = await every(self.with_cards(index, node) for index, node in enumerate(prepared))
        if self.device == "ascend" and not self.table:  # a table lists a super pod's servers together
            pods = [next(iter(node.cards.values()))["super_pod_id"] for node in prepared]
            order = sorted(range(len(pods)), key=lambda index: pods.index(pods[index]))
            self.nodes, prepared = [self.nodes[i] for i in order], [prepared[i] for i in order]
        self.plan = binding.bind(self._spec, self.device, prepared, self.table)
        if stages_inputs and self._spec.inputs:
            await self.standbys.ensure(self.plan, self.nodes)  # they import meanwhile
            staged = await self._inputs.stage([node.leader for node in self.nodes], prepared)
            prepared = [replace(node, inputs=paths) for node, paths in zip(prepared, staged, strict=True)]
            self.plan = replace(self.plan, nodes=prepared)
        for warning in self.plan.warnings:
            self._listener.warn(warning)
        if self.plan.table:
            paths, text = map(environment.table_path, prepared), self.plan.table.encode()
            await every(
                node.leader.call("write", path, 0, text) for node, path in zip(self.nodes, paths, strict=True)
            )
        self.members = [member for node in self.nodes for member in node.members]

    async def reserve(self, previous_device: Device | None = None) -> None:
        spec, cluster, tell = self._spec, self._cluster, self._listener.tell
        if path := tables.table_file(spec, cluster.users_environment):
            self.table = await tables.completed_table(path, spec.timeouts.placement, tell)
        if not cluster.is_open:
            tell(cluster.target.opening)
            await cluster.open()
        self.device, reason = placement.choose_device(spec, await cluster.offers(), self.table)
        if previous_device:
            self.device = previous_device
        else:
            tell(f"device: {self.device} ({placement.COLLECTIVES[self.device]}); {reason}")
        counts = placement.ranks_by_node(spec, self.table, len(cluster.target.hosts) or 1)
        self.wanted_ranks = sum(counts)
        demand = reservation.Demand(spec, self.device, counts, self.table)
        may_wait = previous_device is not None or cluster.target.nodes_may_come
        self._gang, offers = await reservation.reserve(demand, cluster, may_wait, tell)
        tell(f"reserved {self._gang.size} rank(s); starting their actors")
        await self._gang.start_actors(offers)
        self.nodes = sorted(self._gang.nodes, key=self._rank_order)
        for node in self.nodes:
            self.links.open(node)
        members = self._gang.members
        self.facts = dict(
            zip(members, await every(member.call("describe") for member in members), strict=True)
        )
        await every(map(self._compare_clock, self.nodes))
        self.standbys.check_guess([self.facts[node.leader] for node in self.nodes if node.is_local])

    async def prepare(self, nodes: list[GangNode]) -> list[Node]:
        with tempfile.TemporaryFile(buffering=0) as archive:
            has_others = not all(node.is_local for node in nodes)
            await self.code.pack(archive, is_needed=has_others)
            if has_others:
                self._listener.tell(f"shipping the workdir ({archive.tell() / (1 << 20):.1f} MiB)")
            if self._spec.setup:
                self._listener.tell("running setup")
            prepared = await every(self._prepare_node(node, archive) for node in nodes)
        if self._spec.setup:
            await self.code.accept_setup()
        return prepared

    async def level_code(self) -> None:
        pairs = zip(self.nodes, self.plan.nodes, strict=True)
        await self.code.level({node.leader: plan.workdir for node, plan in pairs if not node.is_local})

    async def inventory(self, gang_node: GangNode, node: Node) -> cards.Inventory:
        found = await gang_node.leader.call("survey_cards", self.device, node.env)
        declared = int(gang_node.offer.resources.get(placement.CARD_RESOURCE[self.device], 0))
        return cards.inventory(
            node.host, self.device, found, declared, node.env.get(cards.MASK_VARIABLE[self.device])
        )

    async def with_all_addresses(self, gang_node: GangNode, node: Node) -> Node:
        everything = (await self.inventory(gang_node, node)).cards
        return await self._with_addresses(gang_node, replace(node, cards=everything))

    async def with_cards(self, index: int, node: Node) -> Node:
        gang_node = self.nodes[index]
        inventory = await self.inventory(gang_node, node)
        asked = inventory.asked_for(self._spec, self.table.servers[index] if self.table else None)
        preferred = gang_node.assigned_cards[placement.CARD_RESOURCE[self.device]]
        claimed: dict[str, str] = {}
        while True:
            chosen = inventory.choose(
                node.ranks, asked, preferred, claimed, several_nodes=len(self.nodes) > 1
            )
            if not (taken := await gang_node.leader.call("claim_cards", self.device, chosen)):
                break
            claimed |= taken
        for warning in inventory.warnings(chosen):
            self._listener.warn(warning)
        node = replace(node, cards={entry: inventory.cards[entry] for entry in chosen})
        generates_table = (
            self.device == "ascend" and not self.table and self._spec.ascend.rank_table == "auto"
        )
        return await self._with_addresses(gang_node, node) if generates_table else node

    async def claim_ports(self, count: int, within: range) -> list[int]:
        """The same consecutive ports on every node."""
        for _ in range(50):
            first = random.randrange(within.start, within.stop - count, count) if count else 0
            ports = list(range(first, first + count))
            if all(await every(node.leader.call("claim_ports", ports) for node in self.nodes)):
                return ports
        raise LaunchError(
            f"found no {count} free port(s) from {within.start} to {within.stop - 1}. Free some."
        )

    async def release(self) -> None:
        self.links.close()
        self.members, self.nodes = [], []
        if self._gang:
            await self._gang.release()
            self._gang = None

    def _rank_order(self, node: GangNode) -> tuple[int, bool, str]:
        if self.device == "ascend":  # MindSpore wants ranks in the dictionary order of the server ids
            return 0, False, node.offer.address
        return self._cluster.position_of(node.offer), not node.is_local, node.offer.address

    async def _compare_clock(self, node: GangNode) -> None:
        before = time.time()
        theirs = await node.leader.call("clock")
        after = time.time()
        # A time within the round trip shows no difference at all.
        self.clock_lead[node.offer.id] = 0.0 if before <= theirs <= after else theirs - (before + after) / 2

    async def _prepare_node(self, node: GangNode, archive: BinaryIO) -> Node:
        spec, facts = self._spec, self.facts[node.leader]
        folder = spec.workdir if node.is_local else f"{facts['scratch']}/workdir"
        if not node.is_local:
            await ship(archive, node.leader, folder)
        base = environment.base_environment(
            self._cluster.users_environment, facts["environment"], node.is_local
        )
        seconds = _SETUP_SECONDS if spec.timeouts.start == "auto" else spec.timeouts.start
        order = SetupOrder(
            setup=spec.setup,
            env=base | spec.env,
            workdir=folder,
            seconds=seconds,
            python=spec.python,
            launchers_python=sys.executable,
        )
        self._listener.environment(order["env"])
        left = await node.leader.call("prepare", order)
        self._listener.environment(left["env"])
        if "problem" in left:
            raise LaunchError(f"on {node.offer.host}: {left['problem']}")
        for text in left["failed_lines"]:
            if text.partition("\n")[0] not in self._told:  # every node would say the same
                self._told.add(text.partition("\n")[0])
                self._listener.warn(f"on {facts['host']}, {text}")
        return Node(
            host=facts["host"],
            address=node.offer.address,
            ranks=len(node.members),
            cpus=facts["cpus"],
            env=left["env"],
            python=left["python"],
            python_folder=left["bin"],
            workdir=folder,
            scratch=facts["scratch"],
        )

    async def _with_addresses(self, gang_node: GangNode, node: Node) -> Node:
        physical_ids = [card["physical"] for card in node.cards.values()]
        addresses = await gang_node.leader.call(
            "card_addresses", self._spec.ascend.hccn_conf, physical_ids, node.env
        )
        return replace(node, card_addresses=addresses)
