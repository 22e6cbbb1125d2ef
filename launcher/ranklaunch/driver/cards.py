"""The job's cards on each node: claiming them, their addresses, and waiting until they are free."""

import asyncio
import math
import time
from dataclasses import dataclass, replace

from ranklaunch.driver.agent_client import AgentClient
from ranklaunch.driver.polling import Listener
from ranklaunch.plan import binding, cards, placement
from ranklaunch.plan.binding import Node
from ranklaunch.plan.ranktable import RankTable
from ranklaunch.spec.model import Device, JobSpec
from ranklaunch.text import rank_ranges
from ranklaunch.wire import requests as rq

LETTING_GO_SECONDS = 120  # for the processes of an earlier attempt, which a card's driver ends slowly


@dataclass(frozen=True)
class Cards:
    spec: JobSpec
    device: Device
    table: RankTable | None
    several_nodes: bool
    listener: Listener

    @property
    def generates_table(self) -> bool:
        return self.device == "ascend" and not self.table and binding.wants_table(self.spec)

    async def with_all_addresses(self, agent: AgentClient, node: Node) -> Node:
        everything = (await self._inventory(agent, node)).cards
        return await self._with_addresses(agent, replace(node, cards=everything))

    async def claim(self, index: int, agent: AgentClient, node: Node, is_restart: bool = False) -> Node:
        """`index` is the node's place in the table."""
        deadline = math.inf if self.spec.queue else time.monotonic() + LETTING_GO_SECONDS * is_restart
        has_told = False
        while True:
            try:
                return await self._claim(index, agent, node)
            except cards.CardsHeld:
                if time.monotonic() >= deadline:
                    raise
                if not has_told:
                    has_told = True
                    self.listener.tell(f"waiting for the cards of {agent.host} to be free")
                await asyncio.sleep(1)

    async def until_free(self, agent: AgentClient, node: Node) -> None:
        """An Ascend card refuses a new process while a killed one still holds it."""
        own, began, has_told = {card["physical"] for card in node.cards.values()}, time.monotonic(), False
        while self.device == "ascend":
            found = await agent.ask(rq.SurveyCards(self.device, node.env))
            if not (held := rank_ranges(own & {card["physical"] for card in found if card["holders"]})):
                return
            if time.monotonic() - began > LETTING_GO_SECONDS:
                return self.listener.warn(f"card {held} on {agent.host} is still held; see `npu-smi info`")
            if not has_told:
                has_told = True
                self.listener.tell(f"waiting for card {held} on {agent.host} to be free")
            await asyncio.sleep(1)

    async def _claim(self, index: int, agent: AgentClient, node: Node) -> Node:
        inventory = await self._inventory(agent, node)
        asked = inventory.asked_for(self.spec, self.table.servers[index] if self.table else None)
        preferred = agent.actors.assigned_cards.get(placement.CARD_RESOURCE[self.device], [])
        claimed: dict[str, str] = {}
        while True:
            chosen = inventory.choose(node.ranks, asked, preferred, claimed, self.several_nodes)
            if not (taken := await agent.ask(rq.ClaimCards(self.device, chosen))):
                break
            claimed |= taken
        for warning in inventory.warnings(chosen):
            self.listener.warn(warning)
        node = replace(node, cards=inventory.with_idle_cpus(chosen, node.cpus))
        return await self._with_addresses(agent, node) if self.generates_table else node

    async def _inventory(self, agent: AgentClient, node: Node) -> cards.Inventory:
        found = await agent.ask(rq.SurveyCards(self.device, node.env))
        declared = int(agent.offer.resources.get(placement.CARD_RESOURCE[self.device], 0))
        mask = node.env.get(cards.MASK_VARIABLE[self.device])
        return cards.inventory(node.host, self.device, found, declared, mask)

    async def _with_addresses(self, agent: AgentClient, node: Node) -> Node:
        physical_ids = [card["physical"] for card in node.cards.values()]
        addresses = await agent.ask(rq.FindCardAddresses(self.spec.ascend.hccn_conf, physical_ids, node.env))
        return replace(node, card_addresses=addresses)
