"""Shipping the workdir to the other nodes, and keeping their code the same as this machine's."""

import asyncio
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ranklaunch.agent.checkpoints.folders import FolderWatch
from ranklaunch.background import a_few_at_a_time, every
from ranklaunch.driver import transfer
from ranklaunch.driver.agent_client import AgentClient
from ranklaunch.layouts import TORN_SUFFIX
from ranklaunch.spec.model import JobSpec
from ranklaunch.store import workdir
from ranklaunch.wire import requests as rq
from ranklaunch.wire.orders import WatchOrder


class Code:
    def __init__(self, spec: JobSpec) -> None:
        self._spec, self._folder = spec, Path(spec.workdir)
        self.hashes: dict[str, str] = {}  # of the code that the working nodes have
        self.written_by_setup: set[str] = set()
        self.saves: WatchOrder | None = None  # the run's own are not shipped: each node has its part
        self._copies: Mapping[AgentClient, str] = {}  # the other nodes' workdirs
        self._held: dict[AgentClient, dict[str, str]] = {}  # the hashes of their code, which lag on a spare

    async def ship(self, copies: Mapping[AgentClient, str], tell: Callable[[str], None]) -> None:
        self._copies, self.hashes = copies, await self._look()
        saves = self.saves if copies else None
        left_out = await asyncio.to_thread(lambda: FolderWatch(saves).own_files()) if saves else set()
        self._held = dict.fromkeys(copies, self.hashes)
        left_out |= {path.parent for path in left_out}.difference([self._folder])
        await self._send(
            copies,
            lambda path: path not in left_out and not (saves and f"{TORN_SUFFIX}/" in f"{path}/"),
            tell,
        )

    async def accept_setup(self) -> None:
        """What it wrote is each node's own, such as a configuration with the node's address."""
        before, self.hashes = self.hashes, await self._look()
        self.written_by_setup = {name for name, _ in before.items() ^ self.hashes.items()}
        self._held = dict.fromkeys(self._copies, self.hashes)

    async def level(self, agents: Sequence[AgentClient]) -> None:
        """Bring what has changed here to those nodes' copies of the workdir."""
        now = await self._look()
        copies = {agent: self._copies[agent] for agent in agents if self._held.get(agent, now) != now}
        changed = {name for agent in copies for name in workdir.changed_code(self._held[agent], now)}
        sent = await asyncio.to_thread(lambda: set(workdir.walk(self._folder)) if copies else set())
        stale = [
            name for name in changed if self._folder / name in sent or not (self._folder / name).exists()
        ]
        await every(  # first, since a file is never written through a link
            agent.ask(rq.Remove([f"{copy}/{name}" for name in stale])) for agent, copy in copies.items()
        )
        await self._send(copies, {self._folder / name for name in changed}.__contains__, lambda text: None)
        self._held |= dict.fromkeys(copies, now)
        self.written_by_setup -= set(workdir.changed_code(self.hashes, now))
        self.hashes = now

    async def _look(self) -> dict[str, str]:
        return await asyncio.to_thread(workdir.code_of, self._spec, self.hashes)

    async def _send(
        self,
        copies: Mapping[AgentClient, str],
        is_wanted: Callable[[Path], bool],
        tell: Callable[[str], None],
    ) -> None:
        async def send(agent: AgentClient, folder: str) -> None:
            await transfer.send(agent, archive, f"{folder}.tar")
            await agent.ask(rq.Unpack(f"{folder}.tar", folder))

        if copies:
            with tempfile.TemporaryFile(buffering=0) as archive:
                await asyncio.to_thread(workdir.pack, self._folder, archive, is_wanted=is_wanted)
                tell(f"shipping the workdir ({archive.tell() / (1 << 20):.1f} MiB)")
                await a_few_at_a_time(send(*copy) for copy in copies.items())
