"""Shipping the workdir to the other nodes, and keeping their code the same as this machine's."""

from __future__ import annotations

import asyncio
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from ranklaunch.background import every
from ranklaunch.cluster import transfer
from ranklaunch.cluster.member import Member
from ranklaunch.spec.model import JobSpec
from ranklaunch.store import workdir


class Code:
    def __init__(self, spec: JobSpec) -> None:
        self._spec, self._folder = spec, Path(spec.workdir)
        self.hashes: dict[str, str] = {}  # of the code that every node has
        self.written_by_setup: set[str] = set()

    async def pack(self, archive: BinaryIO, is_needed: bool) -> None:
        self.hashes = await self._look()
        if is_needed:
            await asyncio.to_thread(workdir.pack, self._folder, archive)

    async def accept_setup(self) -> None:
        """What it wrote is each node's own, such as a configuration with the node's address."""
        before, self.hashes = self.hashes, await self._look()
        self.written_by_setup = {name for name, _ in before.items() ^ self.hashes.items()}

    async def level(self, copies: Mapping[Member, str]) -> None:
        """Bring what has changed here to the other nodes' copies of the workdir."""
        now = await self._look()
        if not (changed := workdir.changed_code(self.hashes, now)):
            return
        if copies:
            with tempfile.TemporaryFile(buffering=0) as archive:
                paths = {self._folder / name for name in changed}
                await asyncio.to_thread(workdir.pack, self._folder, archive, is_wanted=paths.__contains__)
                await every(ship(archive, leader, copy) for leader, copy in copies.items())
        for name in (name for name in changed if not (self._folder / name).exists()):
            await every(leader.call("remove_file", f"{copy}/{name}") for leader, copy in copies.items())
        self.hashes = now
        self.written_by_setup -= set(changed)

    async def _look(self) -> dict[str, str]:
        return await asyncio.to_thread(workdir.code_of, self._spec, self.hashes)


async def ship(archive: BinaryIO, leader: Member, folder: str) -> None:
    await transfer.send(leader, archive, f"{folder}.tar")
    await leader.call("unpack", f"{folder}.tar", folder)
