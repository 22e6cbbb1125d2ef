"""A standby on each node. This machine's starts on a guess, so that its import overlaps Ray's start."""

import asyncio
import contextlib
import glob
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ranklaunch.agent.host import preparation
from ranklaunch.agent.host.scratch import Scratch
from ranklaunch.agent.warm_start.standby import Standby, confinement
from ranklaunch.background import every
from ranklaunch.cluster.bundle import unpack_code
from ranklaunch.cluster.interface import Cluster
from ranklaunch.driver.agent_client import AgentClient, AgentLost
from ranklaunch.errors import LaunchError
from ranklaunch.plan import environment
from ranklaunch.plan.binding import Node, Plan, cpu_shares
from ranklaunch.plan.cards import MASK_VARIABLE
from ranklaunch.plan.warm_start import may_start_warm, standby_order
from ranklaunch.spec.model import Device, JobSpec
from ranklaunch.wire import requests as rq
from ranklaunch.wire.orders import StandbyOrder

_CARD_FILES: dict[Device, str] = {"ascend": "/dev/davinci[0-9]*", "gpu": "/dev/nvidia[0-9]*"}


class Standbys:
    def __init__(self, spec: JobSpec, tell: Callable[[str], None]) -> None:
        self._spec, self._tell = spec, tell
        self._guess: tuple[StandbyOrder, Standby] | None = None
        self._cleanup = contextlib.ExitStack()
        self._has_given_up = False
        self._told = {""}

    def start_early(self, cluster: Cluster) -> None:
        can_guess = not self._spec.setup and cluster.may_place_ranks_here  # `setup` may change anything
        if not (can_guess and may_start_warm(self._spec)):
            return
        with contextlib.suppress(OSError, LaunchError):  # the real start will say what is wrong
            scratch = self._cleanup.enter_context(contextlib.closing(Scratch()))
            if order := self._guessed_order(cluster, scratch.path):
                unpack_code(scratch.path)
                standby = self._cleanup.enter_context(contextlib.closing(Standby(scratch.path)))
                standby.ensure(order)
                self._guess = order, standby

    def check_guess(self, agents: Sequence[AgentClient]) -> None:
        if [agent.facts.confinement for agent in agents if agent.is_local] != [confinement()]:
            self._drop_guess()

    async def ensure(self, plan: Plan, agents: Sequence[AgentClient]) -> list[str | None]:
        """Each node's standby, started unless it runs already; None where the ranks start plainly."""
        orders = [
            None
            if self._has_given_up
            else standby_order(self._spec, plan.device, node, node.cards, [rank.cpus for rank in ranks])
            for node, ranks in zip(plan.nodes, plan.ranks_by_node(), strict=True)
        ]
        own = next((order for node, order in zip(agents, orders, strict=True) if node.is_local), None)
        if self._guess and self._guess[0] != own:
            self._drop_guess()
        return await every(map(self._ensure_on, agents, orders))

    async def ensure_on_spare(self, agent: AgentClient, node: Node, device: Device) -> None:
        order = standby_order(self._spec, device, node, node.cards, cpu_shares(self._spec, device, node))
        with contextlib.suppress(AgentLost, LaunchError):  # if it is needed, that is tried again
            await self._ensure_on(agent, None if self._has_given_up else order)

    def give_up(self) -> None:
        """An attempt ended while a rank still waited for the import, which may never end."""
        self._has_given_up = True

    def note_plain(self, reason: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            self._tell(f"each rank imports the framework itself, which is slower: {reason}")

    def close(self) -> None:
        self._cleanup.close()

    def _drop_guess(self) -> None:
        if self._guess:
            self._guess[1].close()
            self._guess = None

    async def _ensure_on(self, agent: AgentClient, order: StandbyOrder | None) -> str | None:
        if agent.is_local and self._guess:
            address, why_plain = await asyncio.to_thread(self._guess[1].ensure, order)
        else:
            address, why_plain = await agent.ask(rq.EnsureStandby(order))
        self.note_plain(why_plain)
        return address

    def _guessed_order(self, cluster: Cluster, scratch: Path) -> StandbyOrder | None:
        spec = self._spec
        device: Device = "cpu" if spec.resources.device == "auto" else spec.resources.device
        if spec.resources.device == "auto":
            device = next((kind for kind in _CARD_FILES if glob.glob(_CARD_FILES[kind])), device)
        is_bound = device == "ascend" and spec.ascend.bind_cpus  # to CPUs that only the cards' survey tells
        if is_bound or (device != "cpu" and cluster.target.address):  # too many imports to risk
            return None
        env = environment.scrubbed(cluster.users_environment) | spec.env
        path = env.get("PATH", "")
        python = preparation.choose_python(spec.python, path, path, sys.executable)
        ranks = spec.resources.ranks_on_each_node
        node = Node(
            host="",
            address="",
            ranks=ranks,
            cpus=sorted(os.sched_getaffinity(0)),
            env=env,
            python=python,
            python_folder=preparation.folder_with_python(python, scratch),
            workdir=spec.workdir,
            scratch=str(scratch),
        )
        mask = "" if device == "cpu" else env.get(MASK_VARIABLE[device], "")
        cards = spec.resources.devices or (mask.split(",") if mask else range(ranks))[:ranks]
        return standby_order(spec, device, node, map(str, cards), [()] * ranks)
