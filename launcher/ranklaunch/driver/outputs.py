"""The ranks' outputs on their way into the run folder. What cannot get there stays on its node.

Each node has a rescue folder for that (see `agent.host.rescue`). The status lists it for as long as it may
hold something, so that a later attempt, or a later driver, collects it.
"""

import asyncio
import contextlib
import errno
import math
import os
import secrets
import shutil
import socket
from collections.abc import Callable
from pathlib import Path
from typing import cast

from ranklaunch.agent.host import rescue
from ranklaunch.agent.host.host import serve_files
from ranklaunch.background import every, in_background
from ranklaunch.driver import transfer
from ranklaunch.driver.agent_client import AgentClient, AgentLost
from ranklaunch.driver.recorder import Recorder
from ranklaunch.driver.worker_group import WorkerGroup
from ranklaunch.errors import LaunchError
from ranklaunch.files import FileEntry
from ranklaunch.store.paths import inside
from ranklaunch.store.status import RescueFolder
from ranklaunch.text import some_of
from ranklaunch.wire import requests as rq
from ranklaunch.wire.messages import AgentPeer, R, Request

_FILES_AT_ONCE = 16  # each holds a descriptor, and some chunks in memory


class _ThisMachine:
    """Reads a rescue folder on the driver's own machine, when no agent is left there to do it."""

    host = socket.gethostname()

    async def ask(self, request: Request[R]) -> R:
        try:
            return cast(R, await in_background(lambda: serve_files(request)))
        except OSError as error:
            raise LaunchError(str(error)) from None


class Outputs:
    """For one attempt."""

    def __init__(
        self, attempt: int, group: WorkerGroup, recorder: Recorder, on_error: Callable[[OSError], None]
    ) -> None:
        """`on_error` hears that the run folder took no more."""
        self._attempt, self._group, self._recorder, self._on_error = attempt, group, recorder, on_error
        self._run = recorder.writer.run
        self._fetching = asyncio.Semaphore(_FILES_AT_ONCE)
        self._planned: dict[AgentClient, RescueFolder] = {}

    async def collect_earlier(self) -> None:
        """What earlier attempts left on the nodes, before this one can write over it."""
        agents = {agent.host: agent for agent in self._group.agents}
        for folder in self._listed():
            if folder["host"] in agents or folder["host"] == _ThisMachine.host:
                await self._collect_rescued(agents.get(folder["host"]) or _ThisMachine(), folder)
            elif not folder.get("is_away"):
                self._relist(folder, folder | {"is_away": True})
                self._recorder.warn(
                    f"{folder['host']} is not among the nodes now, so the outputs of attempt "
                    f"{folder['attempt']} there are not collected. If there are any, they are in "
                    f"{folder['path']}, or after a crash of that machine in {folder['scratch']}."
                )

    def plan_rescue(self) -> list[str]:
        """Each node's rescue folder."""
        for agent in self._group.agents:
            path = f"{agent.facts.lasting_folder}/{rescue.FOLDER_PREFIX}{secrets.token_hex(6)}"
            self._planned[agent] = RescueFolder(
                host=agent.host, path=path, scratch=agent.facts.scratch, attempt=self._attempt
            )
        self._recorder.update(rescue_folders=[*self._listed(), *self._planned.values()])
        self._recorder.write_status()  # before any rank can write, in case the driver is killed
        return [folder["path"] for folder in self._planned.values()]

    async def collect(self) -> None:
        """Once the ranks have ended."""
        cleared = set(await every(self._collect_node(*pair) for pair in self._planned.items()))
        self._recorder.update(rescue_folders=[f for f in self._listed() if f["path"] not in cleared])

    async def _collect_node(self, agent: AgentClient, folder: RescueFolder) -> str | None:
        """The folder's path, if nothing is left there."""
        try:
            held = await every(self._collect_rank(agent, rank) for rank in agent.ranks)
            if not await agent.ask(rq.RescueTheRest(dict(zip(agent.ranks, held, strict=True)))):
                return folder["path"]
            self._tell_where(folder)
        except LaunchError as error:  # such as a full disk there too
            self._recorder.warn(f"outputs that were not collected stay in {folder['scratch']} ({error})")
        except AgentLost:
            if agent.is_local and not agent.was_abandoned:  # its janitor has done the rescue
                await self._collect_rescued(_ThisMachine(), folder)
        return None

    async def _collect_rank(self, agent: AgentClient, rank: int) -> set[str] | None:
        try:
            listing = await agent.ask(rq.ListOutputs(rank, self._room()))
        except LaunchError as error:
            listing = rq.Listing([], [str(error)])
        if links := listing.links:
            self._recorder.warn(f"links among the outputs of rank {rank} are not followed: {some_of(links)}")
        return await self.fetch(agent, rank, self._attempt, listing)

    async def _collect_rescued(self, source: AgentPeer, folder: RescueFolder) -> None:
        try:
            listings = await source.ask(rq.ListRescued(folder["scratch"], folder["path"], self._room()))
            held = [await self.fetch(source, rank, folder["attempt"], own) for rank, own in listings.items()]
            if any(names is not None for names in held):
                return self._tell_where(folder)
            await source.ask(rq.RemoveRescued(folder["path"]))
            self._relist(folder, None)
        except LaunchError as error:
            self._recorder.warn(f"the outputs of attempt {folder['attempt']} were not collected: {error}")

    async def fetch(self, source: AgentPeer, rank: int, attempt: int, listing: rq.Listing) -> set[str] | None:
        """The names that have arrived; None if all have. One that does not holds up no other."""
        folder, arrived, missing = self._run.outputs(rank), set(), list(listing.problems)
        for entry in listing.files:
            try:
                async with self._fetching:
                    await self._fetch_file(source, entry, folder / inside(entry["name"]), attempt)
                arrived.add(entry["name"])
            except LaunchError as error:
                missing.append(str(error))
            except OSError as error:
                missing.append(f"{entry['name']}: {error.strerror}")
                self._on_error(error)
        if missing:
            self._recorder.warn(f"an output of rank {rank} was not collected: {some_of(missing)}")
        return arrived if missing else None

    async def _fetch_file(self, source: AgentPeer, entry: FileEntry, target: Path, attempt: int) -> None:
        """One that an earlier attempt wrote differently is kept."""
        if not entry["sha256"]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        draft = target.with_name(f".incoming-{attempt}")
        try:
            await transfer.fetch(source, entry, draft)
            if target.is_file() and not await asyncio.to_thread(_continues, draft, target):
                earlier = Path(f"{target}.before-attempt-{attempt}")
                while earlier.exists():
                    earlier = Path(f"{earlier}~")
                target.rename(earlier)
            draft.rename(target)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _room(self) -> float:
        """So that no node spends hours on the hash of a file that cannot fit. Some mounts tell no size."""
        with contextlib.suppress(OSError):
            folder = self._run.outputs(0).parent
            usage = shutil.disk_usage(folder if folder.exists() else self._run.path)
            return usage.total - usage.used if usage.total else math.inf
        return math.inf

    def _listed(self) -> list[RescueFolder]:
        return list(self._recorder.status.get("rescue_folders", []))

    def _relist(self, old: RescueFolder, new: RescueFolder | None) -> None:
        listed = (new if folder["path"] == old["path"] else folder for folder in self._listed())
        self._recorder.update(rescue_folders=[folder for folder in listed if folder])

    def _tell_where(self, folder: RescueFolder) -> None:
        self._recorder.warn(
            f"what could not be stored stays on {folder['host']} in {folder['path']}. `launch resume` "
            "collects it."
        )


def _continues(new: Path, old: Path) -> bool:
    with open(new, "rb") as longer, open(old, "rb") as shorter:
        while block := shorter.read(1 << 20):
            if longer.read(len(block)) != block:
                return False
    return True
