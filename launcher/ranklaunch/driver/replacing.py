"""Between two attempts: acting on what `control.bad_nodes` has judged, and getting the nodes ready."""

import asyncio
from collections.abc import Awaitable, Callable

from ranklaunch.cluster.interface import RayLost
from ranklaunch.control.bad_nodes import Judgement
from ranklaunch.driver.agent_client import AgentClient
from ranklaunch.driver.meeting import write_table
from ranklaunch.driver.pair_check import can_check_pairs, check_pairs
from ranklaunch.driver.recorder import Recorder
from ranklaunch.driver.worker_group import WorkerGroup
from ranklaunch.errors import LaunchError
from ranklaunch.plan.placement import NodeName
from ranklaunch.store.status import ExcludedNode
from ranklaunch.text import rank_ranges
from ranklaunch.wire import requests as rq

_LOOK_SECONDS = 5  # between two looks for nodes that have come back
_LOOKS_FOR_LOST_NODES = 3


class Replacer:
    def __init__(self, group: WorkerGroup, recorder: Recorder) -> None:
        self._group, self._recorder = group, recorder
        self._judgement = Judgement()
        listed = recorder.status["excluded_nodes"]
        group.excluded = {NodeName(node["host"], node["address"]): node["reason"] for node in listed}

    def hear(self, judgement: Judgement) -> None:
        self._judgement = judgement
        for node in judgement.cleared:
            self._readmit(node, "the same failure has followed its ranks to another node")

    async def make_ready(self, before_moving: Callable[[], Awaitable[None]]) -> None:
        """`before_moving` runs while all nodes still have their ranks, if one is about to lose them."""
        group, judgement, self._judgement = self._group, self._judgement, Judgement()
        was_ready = group.is_ready
        if group.has_nodes:
            for node, (reason, is_certain) in (await self._accused(judgement)).items():
                await self._exclude(node, reason, is_certain)
        if was_ready and not group.is_ready:
            await before_moving()
        if group.is_ready or await group.bring_in_spares():
            return await group.until_the_cards_are_free()
        known = dict(group.excluded)
        await group.assemble(is_restart=self._recorder.status["attempts"] > 1)
        for node in group.excluded.keys() - known.keys():
            self._record(f"node {node.host} is excluded: {group.excluded[node]}")
        for agent in (agent for agent in group.agents if agent.name in known):
            self._readmit(agent.name, "no other node has come")

    async def until_nodes_are_back(self) -> None:
        """For a group that has shrunk."""
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            try:
                if await self._group.finds_free_nodes(1, seek_lost_nodes=True):
                    return
            except RayLost:  # that ends the attempt, and this with it
                continue

    async def _accused(self, judgement: Judgement) -> dict[NodeName, tuple[str, bool]]:
        """Each with the reason, and whether that is certain."""
        group, culprit = self._group, judgement.culprit
        if judgement.is_unclear and group.is_ready and can_check_pairs(group.spec, group.members):
            await group.until_the_cards_are_free()
            bad = await check_pairs(group, group.members)
            await write_table(group.plan, group.agents)
            if not bad:
                self._recorder.tell("no node stands out as broken or slow")
            return {agent.name: (reason, True) for agent, reason in bad.items()}
        if culprit is None or (len(group.agents) == 1 and not group.spares and not judgement.is_certain):
            return {}
        agent = next((agent for agent in group.agents if agent.name == culprit and agent.is_whole), None)
        if agent and not judgement.is_certain and (gone := await self._missing_cards(agent)):
            return {culprit: (gone, True)}
        return {culprit: (judgement.reason, judgement.is_certain)} if judgement.reason else {}

    async def _missing_cards(self, agent: AgentClient) -> str:
        node = self._group.nodes[agent]
        try:
            found = await agent.ask(rq.SurveyCards(self._group.device, node.env)) if node.cards else []
        except LaunchError as error:
            return f"its cards cannot be listed: {error}"
        gone = {card["physical"] for card in node.cards.values()} - {card["physical"] for card in found}
        return f"card {rank_ranges(gone)} has gone" if gone else ""

    async def _exclude(self, node: NodeName, reason: str, is_certain: bool) -> None:
        """Only if the job can go on without it. On a mere suspicion, it must not have to shrink."""
        group = self._group
        fewest = group.spec.resources.min_nodes if is_certain else None
        others = sum(agent.name != node for agent, _ in group.members)
        lacking = (fewest or len(group.agents)) - others
        if lacking <= 0 or (not group.table and await self._finds_replacements(node, lacking)):
            group.excluded[node] = reason
            self._record(f"node {node.host} is excluded: {reason}")
        elif is_certain:
            self._recorder.warn(
                f"node {node.host} seems bad: {reason}. No other can take its ranks, so it stays. "
                "resources.spare_nodes keeps one ready."
            )

    async def _finds_replacements(self, node: NodeName, count: int) -> bool:
        """A host that was lost earlier may be back, and needs some seconds to join."""
        for _ in range(_LOOKS_FOR_LOST_NODES if self._group.lacks_nodes_but(node) else 0):
            if await self._group.finds_free_nodes(count, seek_lost_nodes=True, but=node):
                return True
            await asyncio.sleep(_LOOK_SECONDS)
        return await self._group.finds_free_nodes(count, seek_lost_nodes=False, but=node)

    def _readmit(self, node: NodeName, reason: str) -> None:
        if self._group.excluded.pop(node, None):
            self._record(f"node {node.host} is no longer excluded: {reason}")

    def _record(self, warning: str) -> None:
        hide, excluded = self._recorder.secrets.hide, self._group.excluded
        listed = [ExcludedNode(host=n.host, address=n.address, reason=hide(excluded[n])) for n in excluded]
        self._recorder.update(excluded_nodes=listed)
        self._recorder.warn(warning)
