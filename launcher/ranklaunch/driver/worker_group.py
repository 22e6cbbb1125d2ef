"""The nodes of a job, each with its agent: reserved, set up, holding its cards, and bound to ranks.

It outlives attempts, so a restart costs only the training processes. A spare node is as ready as the
others, but has no ranks until it takes the place of one.
"""

import asyncio
import contextlib
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from ranklaunch.background import every
from ranklaunch.cluster.interface import Cluster, Reservation
from ranklaunch.control.failures import Failure
from ranklaunch.driver import reservation, tables
from ranklaunch.driver.agent_client import AgentClient, AgentLost
from ranklaunch.driver.cards import Cards
from ranklaunch.driver.code import Code
from ranklaunch.driver.inputs import Inputs
from ranklaunch.driver.meeting import write_table
from ranklaunch.driver.polling import Listener, poll
from ranklaunch.driver.standbys import Standbys
from ranklaunch.errors import LaunchError
from ranklaunch.frameworks import framework_of
from ranklaunch.plan import binding, environment, placement
from ranklaunch.plan.binding import Node, Plan
from ranklaunch.plan.placement import NodeName
from ranklaunch.plan.ranktable import RankTable
from ranklaunch.spec.model import Device, JobSpec
from ranklaunch.store.checkpoints import Checkpoint
from ranklaunch.text import some_of
from ranklaunch.wire import requests as rq
from ranklaunch.wire.events import ActorLost, News

_SETUP_SECONDS = 900.0
_Preparation = Callable[[AgentClient], Awaitable[Node]]


class WorkerGroup:
    plan: Plan
    device: Device
    cards: Cards

    def __init__(self, spec: JobSpec, cluster: Cluster, listener: Listener) -> None:
        self.spec, self._cluster, self.listener = spec, cluster, listener
        self.code = Code(spec)
        self.standbys = Standbys(spec, listener.tell)
        self.agents: list[AgentClient] = []  # in the order of the plan's nodes
        self.spares: list[AgentClient] = []  # and those that have lost their place to one
        self.nodes: dict[AgentClient, Node] = {}  # of both
        self.excluded: dict[NodeName, str] = {}  # each with the reason
        self._is_assembled = self._was_assembled = self._has_device = False
        self.has_saves = False  # frequent ones, in the nodes' scratch folders
        self.table: RankTable | None = None
        self.earlier: Checkpoint | None = None  # of the run that this one comes after
        self.wanted_ranks = self.wanted_nodes = 0
        self._told: set[str] = set()
        self._reservation: Reservation | None = None
        self._polling: asyncio.Future[None] | None = None
        self._inputs = Inputs(spec, cluster.users_environment | spec.env, listener.tell)

    @property
    def has_nodes(self) -> bool:
        return self._is_assembled and self._cluster.is_open

    @property
    def is_ready(self) -> bool:
        return self.has_nodes and all(map(self._is_usable, self.agents))

    @property
    def members(self) -> list[tuple[AgentClient, Node]]:
        """The nodes that can take ranks, with the spares."""
        return [(agent, node) for agent, node in self.nodes.items() if self._is_usable(agent)]

    def lacks_nodes_but(self, known: NodeName) -> bool:
        """Whether some other node is neither here nor excluded."""
        here = {agent.name for agent in self.nodes if not agent.is_lost}
        return len({known, *here, *self.excluded}) < self.wanted_nodes + self.spec.resources.spare_nodes

    @property
    def ready_spares(self) -> list[AgentClient]:
        return list(filter(self._is_usable, self.spares))

    async def assemble(self, stages_inputs: bool = True, is_restart: bool = False) -> None:
        await self.release()
        await self.reserve()
        fewest = (self.spec.resources.min_nodes if is_restart else None) or self.wanted_nodes
        everyone = list(self.agents)

        async def claim(agent: AgentClient) -> Node:
            node = await self.cards.claim(self.agents.index(agent), agent, self.nodes[agent], is_restart)
            if self.cards.generates_table and binding.needs_addresses(node, self.cards.several_nodes):
                binding.check_addresses(self.spec, node)
            return node

        await self.prepare(everyone, lambda work: self._on_each(work, fewest))
        if self.table:
            addressed = await every(map(self.cards.with_all_addresses, self.agents, self.nodes.values()))
            self.agents = [self.agents[i] for i in binding.match_servers(self.table, addressed)]
        if self.device != "cpu":
            await self._on_each(claim, fewest)
        self.agents = self.agents[: self.wanted_nodes]
        self.spares = [agent for agent in everyone if agent not in self.agents]
        self._bind()
        if self.earlier:
            places = await self._inputs.hand_on(self.earlier, list(self.nodes), list(self.nodes.values()))
            for agent, place in zip(list(self.nodes), places, strict=True):
                self.nodes[agent] = replace(self.nodes[agent], after=place)
            self._bind()
        if stages_inputs and self.spec.inputs:
            await self.standbys.ensure(self.plan, self.agents)  # they import meanwhile
            staged = await self._inputs.stage(list(self.nodes), list(self.nodes.values()))
            for agent, paths in zip(list(self.nodes), staged, strict=True):
                self.nodes[agent] = replace(self.nodes[agent], inputs=paths)
            self._bind()
        for warning in self.plan.warnings:
            self.listener.warn(warning)
        await write_table(self.plan, self.agents)
        self._is_assembled = self._was_assembled = self._has_device = True
        if spares := [agent.host for agent in self.ready_spares]:
            self.listener.tell(f"spare: {some_of(spares)}")
        if len(spares) < (wanted := self.spec.resources.spare_nodes):
            self.listener.warn(f"resources.spare_nodes asks for {wanted}, and {len(spares)} could be had")

    async def _on_each(self, work: _Preparation, fewest: int) -> list[Node]:
        """A node on which it fails is excluded, as long as enough are left."""
        done, agents = {}, list(self.agents)

        async def try_on(agent: AgentClient) -> None:
            try:
                done[agent] = await work(agent)
            except LaunchError as error:
                if len(self.agents) <= fewest:
                    raise
                self.agents.remove(agent)
                self.spares.append(agent)  # so that it is released
                self.excluded[agent.name] = f"it could not be made ready ({str(error).partition(chr(10))[0]})"

        await every(map(try_on, agents))
        self.nodes = {agent: done[agent] for agent in self.agents}
        return list(self.nodes.values())

    async def bring_in_spares(self) -> bool:
        """In place of the nodes that are lost or excluded. False if the group must be assembled anew."""
        leaving = [agent for agent in self.agents if not self._is_usable(agent)]
        is_nodes_fault = all(agent.is_node_lost or agent.name in self.excluded for agent in leaving)
        if not (self.has_nodes and is_nodes_fault and len(leaving) <= len(self.ready_spares)):
            return False
        for agent in self.agents if self.has_saves else ():  # parts of two attempts must not make one save
            with contextlib.suppress(AgentLost, LaunchError):
                await agent.ask(rq.KeepOnlySave(agent.ranks, None))
        for old, new in zip(leaving, self.ready_spares, strict=False):
            self.listener.tell(f"the spare {new.host} takes the place of {old.host}")
            self.agents[self.agents.index(old)], self.spares[self.spares.index(new)] = new, old
            old.ranks = []
        self._bind()
        await write_table(self.plan, self.agents)
        return self.is_ready

    async def until_the_cards_are_free(self) -> None:
        await every(self.cards.until_free(agent, self.nodes[agent]) for agent in self.agents)

    async def warm_the_spares(self) -> None:
        await every(
            self.standbys.ensure_on_spare(agent, self.nodes[agent], self.device)
            for agent in self.ready_spares
        )

    async def finds_free_nodes(self, count: int, seek_lost_nodes: bool, but: NodeName | None = None) -> bool:
        """Beside its own."""
        own = {agent.offer.id for agent in self.nodes if not agent.is_lost}
        offers = await self._cluster.offers(seek_lost_nodes)
        others = [
            offer for offer in offers if offer.id not in own and offer.name not in (but, *self.excluded)
        ]
        counts = [self.spec.resources.ranks_on_each_node] * count
        return await reservation.is_free(
            placement.bundles(self.spec, self.device, counts, others, None), self._cluster
        )

    def take_over(self, device: Device | None) -> None:
        """From a lost driver, whose nodes may be back later than the new one."""
        self._cluster.target = replace(self._cluster.target, nodes_may_come=True)
        if device:
            self.device, self._has_device = device, True

    def dissolve(self) -> None:
        """So that the next attempt assembles it anew."""
        self._is_assembled = False

    async def reserve(self) -> None:
        spec, cluster, tell = self.spec, self._cluster, self.listener.tell
        if path := tables.table_file(spec, cluster.users_environment):
            self.table = await tables.completed_table(path, spec.timeouts.placement, tell)
        if not cluster.is_open:
            tell(cluster.target.opening)
            for warning in await cluster.open():
                self.listener.warn(warning)
        if not self._has_device:  # else it keeps it, though the nodes that had one may be lost
            self.device, reason = placement.choose_device(spec, await cluster.offers(), self.table)
            tell(f"device: {self.device} ({framework_of(spec).collectives(self.device)}); {reason}")
        spares = 0 if self.table else spec.resources.spare_nodes
        counts = placement.ranks_by_node(spec, self.table, max(1, len(cluster.target.hosts) - spares))
        self.wanted_ranks, self.wanted_nodes = sum(counts), len(counts)
        bundles_among = partial(
            placement.bundles, spec, self.device, counts + counts[:1] * spares, table=self.table
        )
        wish = reservation.Wish(bundles_among, len(counts), self.excluded, is_first=not self._was_assembled)
        self._reservation, offers = await reservation.reserve(spec, wish, cluster, tell)
        self.agents = list(map(AgentClient, await self._reservation.start_actors(offers)))
        if self.device == "ascend":  # MindSpore wants ranks in the dictionary order of the server ids
            self.agents.sort(key=lambda agent: agent.offer.address)
        elif cluster.target.hosts:
            places = {offer.id: place for place, offer in enumerate(offers)}
            self.agents.sort(key=lambda agent: places[agent.offer.id])
        else:
            self.agents.sort(key=lambda agent: (not agent.is_local, agent.offer.address))
        self.cards = Cards(
            spec, self.device, self.table, min(len(self.agents), len(counts)) > 1, self.listener
        )
        listener = replace(self.listener, news=self._hear, lost=self._lose)
        self._polling = self.listener.spawn(poll(list(self.agents), cluster, listener))
        await every(map(self._describe, self.agents))
        self.standbys.check_guess(self.agents)

    async def prepare(
        self,
        agents: list[AgentClient],
        on_each: Callable[[_Preparation], Awaitable[list[Node]]] | None = None,
    ) -> list[Node]:
        def work(agent: AgentClient) -> Awaitable[Node]:
            return self._prepare(agent, copies.get(agent, self.spec.workdir))

        copies = {agent: f"{agent.facts.scratch}/workdir" for agent in agents if not agent.is_local}
        await self.code.ship(copies, self.listener.tell)
        if self.spec.setup:
            self.listener.tell("running setup")
        prepared = await (on_each(work) if on_each else every(map(work, agents)))
        if self.spec.setup:
            await self.code.accept_setup()
        return prepared

    async def release(self) -> None:
        if self._polling:
            self._polling.cancel()
        await asyncio.gather(*(agent.close() for agent in (*self.agents, *self.spares)))
        self.agents, self.spares, self.nodes = [], [], {}
        self._is_assembled = self.has_saves = False
        if self._reservation:
            await self._reservation.release()
            self._reservation = None

    def _is_usable(self, agent: AgentClient) -> bool:
        return agent.is_whole and agent.name not in self.excluded

    def _bind(self) -> None:
        if self.device == "ascend" and not self.table:  # a table lists a super pod's servers together
            self.agents.sort(key=lambda agent: agent.offer.address)
            pods = {a: next(iter(self.nodes[a].cards.values()))["super_pod_id"] for a in self.agents}
            order = list(dict.fromkeys(pods.values()))
            self.agents.sort(key=lambda agent: order.index(pods[agent]))
        self.plan = binding.bind(self.spec, self.device, [self.nodes[a] for a in self.agents], self.table)
        for agent, ranks in zip(self.agents, self.plan.ranks_by_node(), strict=True):
            agent.ranks = [rank.rank for rank in ranks]

    def _hear(self, agent: AgentClient, news: News) -> None:
        if agent.ranks or not self._is_assembled:
            self.listener.news(agent, news)
        elif agent.has_all_actors and any(isinstance(event, ActorLost) for event in news.events):
            agent.has_all_actors = False
            self.listener.warn(f"{agent.host} is no spare any more: one of its actors is lost")

    def _lose(self, agent: AgentClient, failure: Failure) -> None:
        if agent.ranks or not self._is_assembled:
            self.listener.lost(agent, failure)
        elif not agent.is_node_lost:  # that has been told
            self.listener.warn(f"{failure.message}, so it is no spare any more")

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
