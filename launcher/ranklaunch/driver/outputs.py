"""The ranks' outputs on their way into the run folder. What cannot get there stays on its node.

Each node has a rescue folder for that (see `node.rescue`). The status lists it for as long as it may hold
something, so that a later attempt, or a later driver, collects it.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import math
import os
import secrets
import shutil
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ranklaunch.background import every, in_background
from ranklaunch.cluster import transfer
from ranklaunch.cluster.member import MemberLost
from ranklaunch.driver.recorder import Recorder
from ranklaunch.driver.site import Site
from ranklaunch.errors import LaunchError
from ranklaunch.node import files, rescue
from ranklaunch.node.files import FileEntry
from ranklaunch.node.orders import OutputsOrder
from ranklaunch.store.paths import inside
from ranklaunch.text import some_of

_FILES_AT_ONCE = 16  # each holds a descriptor, and some chunks in memory
RescueFolder = dict[str, Any]  # host, path, scratch and attempt


@dataclass
class _Arrival:
    names: set[str] = field(default_factory=set)  # of those that are in the run folder
    is_whole: bool = False


class _ThisMachine:
    """Reads a rescue folder on the driver's own machine, when no actor is left there to do it."""

    host = socket.gethostname()

    async def call(self, method: str, *args: Any) -> Any:
        work: dict[str, Callable[..., Any]] = {
            "rescued": rescue.rescued,
            "read": files.read_at,
            "remove_rescued": rescue.remove,
        }
        try:
            return await in_background(lambda: work[method](*args))
        except OSError as error:
            raise LaunchError(str(error)) from None


class Outputs:
    """For one attempt."""

    def __init__(
        self, attempt: int, site: Site, recorder: Recorder, on_error: Callable[[OSError], None]
    ) -> None:
        """`on_error` hears that the run folder took no more."""
        self._attempt, self._site, self._recorder, self._on_error = attempt, site, recorder, on_error
        self._run = recorder.writer.run
        self._fetching = asyncio.Semaphore(_FILES_AT_ONCE)
        self._planned: list[tuple[RescueFolder, dict[int, OutputsOrder]]] = []  # by node

    async def collect_earlier(self) -> None:
        """What earlier attempts left on the nodes, before this one can write over it."""
        leaders = {node.leader.host: node.leader for node in self._site.nodes}
        for folder in self._listed():
            if folder["host"] in leaders or folder["host"] == _ThisMachine.host:
                await self._collect_rescued(leaders.get(folder["host"]) or _ThisMachine(), folder)
            elif not folder.get("is_away"):
                self._relist(folder, folder | {"is_away": True})
                self._recorder.warn(
                    f"{folder['host']} is not among the nodes now, so the outputs of attempt "
                    f"{folder['attempt']} there are not collected. If there are any, they are in "
                    f"{folder['path']}, or after a crash of that machine in {folder['scratch']}."
                )

    async def plan_rescue(self, orders: Callable[[int], OutputsOrder]) -> None:
        site, planned = self._site, []
        for node, ranks in zip(site.nodes, site.plan.ranks_by_node(), strict=True):
            facts = site.facts[node.leader]
            path = f"{facts['lasting_folder']}/{rescue.FOLDER_PREFIX}{secrets.token_hex(6)}"
            folder = {
                "host": node.leader.host,
                "path": path,
                "scratch": facts["scratch"],
                "attempt": self._attempt,
            }
            planned.append((folder, {rank.rank: orders(rank.rank) for rank in ranks}))
        self._recorder.update(rescue_folders=[*self._listed(), *(folder for folder, _ in planned)])
        self._recorder.write_status()  # before any rank can write, in case the driver is killed
        self._planned = planned
        await every(
            node.leader.call("plan_rescue", folder["path"], own)
            for node, (folder, own) in zip(site.nodes, planned, strict=True)
        )

    async def keep_checkpoint(self, rank: int, step: int, staged: str) -> None:
        folder, _ = self._planned[self._site.plan.ranks[rank].node]
        await self._site.members[rank].call("keep_checkpoint", staged, folder["path"], rank, step)

    async def collect(self) -> None:
        """Once the ranks have ended."""
        done = await every(self._collect_node(index, *plan) for index, plan in enumerate(self._planned))
        cleared = {
            folder["path"] for (folder, _), is_clear in zip(self._planned, done, strict=True) if is_clear
        }
        self._recorder.update(rescue_folders=[f for f in self._listed() if f["path"] not in cleared])

    async def _collect_node(
        self, index: int, folder: RescueFolder, orders: Mapping[int, OutputsOrder]
    ) -> bool:
        """Whether nothing is left there."""
        node = self._site.nodes[index]
        try:
            if not node.leader.is_lost:
                arrivals = await every(self._collect_rank(index, *pair) for pair in orders.items())
                held = {
                    rank: None if a.is_whole else a.names for rank, a in zip(orders, arrivals, strict=True)
                }
                if not await node.leader.call("rescue_the_rest", folder["path"], held):
                    return True
                self._tell_where(folder)
                return False
        except LaunchError as error:  # such as a full disk there too
            self._recorder.warn(f"outputs that were not collected stay in {folder['scratch']} ({error})")
            return False
        except MemberLost:
            pass
        # The first actor is gone, and its janitor has done the rescue.
        survivor = next((member for member in node.members if not member.is_lost), None)
        if (survivor or node.is_local) and not any(member.was_abandoned for member in node.members):
            with contextlib.suppress(MemberLost):
                await self._collect_rescued(survivor or _ThisMachine(), folder)
        return False

    async def _collect_rank(self, index: int, rank: int, order: OutputsOrder) -> _Arrival:
        own, arrival = self._site.members[rank], _Arrival()
        member = self._site.nodes[index].leader if own.is_lost and not own.was_abandoned else own
        with contextlib.suppress(MemberLost):
            try:
                entries, problems, links = await member.call("outputs", order, self._room())
            except LaunchError as error:
                entries, problems, links = [], [str(error)], []
            if links:
                self._recorder.warn(
                    f"links among the outputs of rank {rank} are not followed: {some_of(links)}"
                )
            await self.fetch(member, rank, self._attempt, entries, problems, arrival)
        return arrival

    async def _collect_rescued(self, source: transfer.Source, folder: RescueFolder) -> None:
        try:
            listing = await source.call("rescued", folder["scratch"], folder["path"], self._room())
            arrivals = {rank: _Arrival() for rank in listing}
            for rank, (entries, problems) in listing.items():
                await self.fetch(source, rank, folder["attempt"], entries, problems, arrivals[rank])
            if all(arrival.is_whole for arrival in arrivals.values()):
                await source.call("remove_rescued", folder["path"])
                self._relist(folder, None)
                return
        except LaunchError as error:
            self._recorder.warn(f"the outputs of attempt {folder['attempt']} were not collected: {error}")
            return
        self._tell_where(folder)

    async def fetch(
        self,
        source: transfer.Source,
        rank: int,
        attempt: int,
        entries: Sequence[FileEntry],
        problems: Sequence[str] = (),
        arrival: _Arrival | None = None,
    ) -> None:
        """A file that does not arrive is a warning, and does not hold up the others."""
        arrival, missing = arrival or _Arrival(), list(problems)
        for entry in entries:
            try:
                async with self._fetching:
                    await self._fetch_file(
                        source, entry, self._run.outputs(rank) / inside(entry["name"]), attempt
                    )
                arrival.names.add(entry["name"])
            except LaunchError as error:
                missing.append(str(error))
            except OSError as error:
                missing.append(f"{entry['name']}: {error.strerror}")
                self._on_error(error)
        if missing:
            self._recorder.warn(f"an output of rank {rank} was not collected: {some_of(missing)}")
        arrival.is_whole = not missing

    async def _fetch_file(
        self, source: transfer.Source, entry: FileEntry, target: Path, attempt: int
    ) -> None:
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
