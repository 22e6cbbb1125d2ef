"""The nodes of a job, each with its agent: reserved, set up, holding its cards, and bound to ranks.

It outlives attempts, so a restart costs only the training processes.
"""

import asyncio
import random
import sys
import time
from dataclasses import replace
from functools import partial

from ranklaunch.background import a_few_at_a_time, every
from ranklaunch.cluster.interface import Cluster, Reservation
from ranklaunch.driver import reservation, tables
from ranklaunch.driver.agent_client import AgentClient
from ranklaunch.driver.code import Code
from ranklaunch.driver.inputs import Inputs
from ranklaunch.driver.polling import Listener, poll
from ranklaunch.driver.standbys import Standbys
from ranklaunch.errors import LaunchError
from ranklaunch.plan import binding, cards, environment, placement
from ranklaunch.plan.binding import Node, Plan
from ranklaunch.plan.ranktable import RankTable
from ranklaunch.spec.model import Device, JobSpec
from ranklaunch.wire import requests as rq

_SETUP_SECONDS = 900.0


class WorkerGroup:
    plan: Plan
    device: Device

    def __init__(self, spec: JobSpec, cluster: Cluster, listener: Listener) -> None:
        self.spec, self._cluster, self.listener = spec, cluster, listener
        self.code = Code(spec)
        self.standbys = Standbys(spec, listener.tell)
        self.agents: list[AgentClient] = []  # in the order of the plan's nodes
        self._is_assembled = self._was_assembled = False
        self.has_saves = False  # frequent ones, in the nodes' scratch folders
        self.table: RankTable | None = None
        self.wanted_ranks = self.wanted_nodes = 0
        self._told: set[str] = set()
        self._reservation: Reservation | None = None
        self._polling: asyncio.Future[None] | None = None
        self._inputs = Inputs(spec, cluster.users_environment | spec.env, listener.tell)

    @property
    def is_ready(self) -> bool:
        is_whole = all(agent.has_all_actors and not agent.is_lost for agent in self.agents)
        return self._is_assembled and self._cluster.is_open and is_whole

    @property
    def generates_table(self) -> bool:
        return self.device == "ascend" and not self.table and binding.wants_table(self.spec)

    async def assemble(self, stages_inputs: bool = True) -> None:
        await self.release()
        await self.reserve()
        prepared = await self.prepare(self.agents)
        if self.table:
            addressed = await every(map(self.with_all_addresses, self.agents, prepared))
            order = binding.match_servers(self.table, addressed)
            self.agents, prepared = [self.agents[i] for i in order], [prepared[i] for i in order]
        if self.device != "cpu":
            prepared = await every(self.with_cards(index, node) for index, node in enumerate(prepared))
        if self.device == "ascend" and not self.table:  # a table lists a super pod's servers together
            pods = [next(iter(node.cards.values()))["super_pod_id"] for node in prepared]
            order = sorted(range(len(pods)), key=lambda index: pods.index(pods[index]))
            self.agents, prepared = [self.agents[i] for i in order], [prepared[i] for i in order]
        self.plan = binding.bind(self.spec, self.device, prepared, self.table)
        if stages_inputs and self.spec.inputs:
            await self.standbys.ensure(self.plan, self.agents)  # they import meanwhile
            staged = await self._inputs.stage(self.agents, prepared)
            prepared = [replace(node, inputs=paths) for node, paths in zip(prepared, staged, strict=True)]
            self.plan = replace(self.plan, nodes=prepared)
        for warning in self.plan.warnings:
            self.listener.warn(warning)
        for agent, ranks in zip(self.agents, self.plan.ranks_by_node(), strict=True):
            agent.ranks = [rank.rank for rank in ranks]
        if self.plan.table:
            paths, text = map(environment.table_path, prepared), self.plan.table.encode()
            await a_few_at_a_time(
                agent.ask(rq.Write(path, 0, text)) for agent, path in zip(self.agents, paths, strict=True)
            )
        self._is_assembled = self._was_assembled = True

    async def reserve(self) -> None:
        spec, cluster, tell = self.spec, self._cluster, self.listener.tell
        if path := tables.table_file(spec, cluster.users_environment):
            self.table = await tables.completed_table(path, spec.timeouts.placement, tell)
        if not cluster.is_open:
            tell(cluster.target.opening)
            for warning in await cluster.open():
                self.listener.warn(warning)
        if not self._was_assembled:  # else it keeps its device, though the nodes that had one may be lost
            self.device, reason = placement.choose_device(spec, await cluster.offers(), self.table)
            tell(f"device: {self.device} ({placement.COLLECTIVES[self.device]}); {reason}")
        counts = placement.ranks_by_node(spec, self.table, len(cluster.target.hosts) or 1)
        self.wanted_ranks, self.wanted_nodes = sum(counts), len(counts)
        may_wait = self._was_assembled or cluster.target.nodes_may_come
        bundles_among = partial(placement.bundles, spec, self.device, counts, table=self.table)
        self._reservation, offers = await reservation.reserve(spec, bundles_among, cluster, may_wait, tell)
        self.agents = list(map(AgentClient, await self._reservation.start_actors(offers)))
        if self.device == "ascend":  # MindSpore wants ranks in the dictionary order of the server ids
            self.agents.sort(key=lambda agent: agent.offer.address)
        elif cluster.target.hosts:
            places = {offer.id: place for place, offer in enumerate(offers)}
            self.agents.sort(key=lambda agent: places[agent.offer.id])
        else:
            self.agents.sort(key=lambda agent: (not agent.is_local, agent.offer.address))
        self._polling = self.listener.spawn(poll(self.agents, cluster, self.listener))
        await every(map(self._describe, self.agents))
        self.standbys.check_guess(self.agents)

    async def prepare(self, agents: list[AgentClient]) -> list[Node]:
        copies = {agent: f"{agent.facts.scratch}/workdir" for agent in agents if not agent.is_local}
        await self.code.ship(copies, self.listener.tell)
        if self.spec.setup:
            self.listener.tell("running setup")
        prepared = await every(self._prepare(agent, copies.get(agent, self.spec.workdir)) for agent in agents)
        if self.spec.setup:
            await self.code.accept_setup()
        return prepared

    async def _inventory(self, agent: AgentClient, node: Node) -> cards.Inventory:
        found = await agent.ask(rq.SurveyCards(self.device, node.env))
        declared = int(agent.offer.resources.get(placement.CARD_RESOURCE[self.device], 0))
        mask = node.env.get(cards.MASK_VARIABLE[self.device])
        return cards.inventory(node.host, self.device, found, declared, mask)

    async def with_all_addresses(self, agent: AgentClient, node: Node) -> Node:
        everything = (await self._inventory(agent, node)).cards
        return await self._with_addresses(agent, replace(node, cards=everything))

    async def with_cards(self, index: int, node: Node) -> Node:
        agent = self.agents[index]
        inventory = await self._inventory(agent, node)
        asked = inventory.asked_for(self.spec, self.table.servers[index] if self.table else None)
        preferred = agent.actors.assigned_cards.get(placement.CARD_RESOURCE[self.device], [])
        claimed: dict[str, str] = {}
        while True:
            chosen = inventory.choose(
                node.ranks, asked, preferred, claimed, several_nodes=len(self.agents) > 1
            )
            if not (taken := await agent.ask(rq.ClaimCards(self.device, chosen))):
                break
            claimed |= taken
        for warning in inventory.warnings(chosen):
            self.listener.warn(warning)
        node = replace(node, cards={entry: inventory.cards[entry] for entry in chosen})
        return await self._with_addresses(agent, node) if self.generates_table else node

    async def claim_ports(self, count: int, within: range) -> list[int]:
        """The same consecutive ports on every node."""
        for _ in range(50):
            first = random.randrange(within.start, within.stop - count, count) if count else 0
            ports = list(range(first, first + count))
            if not count or all(await every(agent.ask(rq.ClaimPorts(ports)) for agent in self.agents)):
                return ports
        raise LaunchError(
            f"found no {count} free port(s) from {within.start} to {within.stop - 1}. Free some."
        )

    async def release(self) -> None:
        if self._polling:
            self._polling.cancel()
        await asyncio.gather(*(agent.close() for agent in self.agents))
        self.agents, self._is_assembled, self.has_saves = [], False, False
        if self._reservation:
            await self._reservation.release()
            self._reservation = None

    async def _describe(self, agent: AgentClient) -> None:
        before, agent.facts, after = time.time(), await agent.ask(rq.Describe()), time.time()
        if not before <= agent.facts.clock <= after:  # a time within the round trip shows no difference
            agent.clock_lead = agent.facts.clock - (before + after) / 2

    async def _prepare(self, agent: AgentClient, folder: str) -> Node:
        spec, facts = self.spec, agent.facts
        users = self._cluster.users_environment
        env = environment.base_environment(users, facts.environment, agent.is_local) | spec.env
        seconds = _SETUP_SECONDS if spec.timeouts.start == "auto" else spec.timeouts.start
        self.listener.environment(env)
        left = await agent.ask(rq.Prepare(spec.setup, env, folder, seconds, spec.python, sys.executable))
        self.listener.environment(left.env)
        if left.problem:
            raise LaunchError(f"on {agent.host}: {left.problem}")
        for text in left.failed_lines:
            if text.partition("\n")[0] not in self._told:  # every node would say the same
                self._told.add(text.partition("\n")[0])
                self.listener.warn(f"on {facts.host}, {text}")
        where = facts.host, agent.offer.address, len(agent.actors.rank_pids), facts.cpus
        return Node(*where, left.env, left.python, left.python_folder, folder, facts.scratch)

    async def _with_addresses(self, agent: AgentClient, node: Node) -> Node:
        physical_ids = [card["physical"] for card in node.cards.values()]
        addresses = await agent.ask(rq.FindCardAddresses(self.spec.ascend.hccn_conf, physical_ids, node.env))
        return replace(node, card_addresses=addresses)
