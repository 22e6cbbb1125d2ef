"""Checkpoints on their way between the nodes and the run folder.

The order is what keeps them safe: transfer and check the hash, fsync, commit the manifest, and only
then prune the older ones and free the node's copy.
"""

from __future__ import annotations

import asyncio
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ranklaunch.cluster import transfer
from ranklaunch.cluster.member import Member
from ranklaunch.control import events as ev
from ranklaunch.control.retention import to_prune
from ranklaunch.driver.recorder import Recorder
from ranklaunch.driver.site import Site, every
from ranklaunch.errors import InputError
from ranklaunch.spec.model import JobSpec
from ranklaunch.store.checkpoints import Checkpoint, StoredFile, inside

_TRANSFERS_AT_ONCE = 2


@dataclass
class _Incoming:
    folder: Path
    files: dict[str, StoredFile] = field(default_factory=dict)


class Collector:
    """For one attempt."""

    def __init__(self, spec: JobSpec, attempt: int, recorder: Recorder) -> None:
        self._spec, self._attempt, self._recorder = spec, attempt, recorder
        self._store = recorder.writer.run.checkpoints
        self._incoming: dict[int, _Incoming] = {}
        self._numbers = itertools.count()
        self._transfers = asyncio.Semaphore(_TRANSFERS_AT_ONCE)
        self._committing = asyncio.Lock()
        self._in_turn: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    def turn_of(self, rank: int) -> asyncio.Lock:
        """A rank's checkpoints arrive in the order in which it saved them."""
        return self._in_turn[rank]

    async def receive(self, member: Member, rank: int, offer: dict[str, Any]) -> None:
        step = offer["step"]
        if step not in self._incoming:
            self._incoming[step] = _Incoming(
                self._store.incoming(f"{step}-{self._attempt}-{next(self._numbers)}")
            )
        incoming = self._incoming[step]
        incoming.folder.mkdir(parents=True, exist_ok=True)
        async with self._transfers:
            for entry in offer["files"]:
                name = self._store.stored_name(
                    entry["name"], rank if self._spec.checkpoints.ranks == "all" else None
                )
                await transfer.fetch(member, entry, incoming.folder / inside(name))
                incoming.files[name] = StoredFile(name, entry["size"], entry["sha256"])

    async def commit(self, order: ev.Commit, world_size: int) -> None:
        incoming = self._incoming.pop(order.step)
        parts = world_size if self._spec.checkpoints.ranks == "all" else 0
        facts = {"step": order.step, "attempt": self._attempt, "parts": parts}
        async with self._committing:
            await asyncio.to_thread(
                self._store.commit, incoming.folder, list(incoming.files.values()), facts, order.set_aside
            )
            if order.set_aside:
                return
            self._recorder.event(
                "checkpoint", step=order.step, bytes=sum(file.size for file in incoming.files.values())
            )
            self._recorder.scores.committed(order.step)
            self._recorder.rescore()
            for step in to_prune(self._spec.checkpoints, self._store.steps(), self._recorder.scores.by_step):
                await asyncio.to_thread(self._store.prune, step)

    async def discard_incomplete(self) -> None:
        await asyncio.to_thread(self._store.recover)

    async def newest_whole(self) -> Checkpoint | None:
        for step in reversed(self._store.steps()):
            found = await asyncio.to_thread(self._store.examine, step)
            if isinstance(found, Checkpoint):
                return found
            moved = self._store.quarantine(step)
            earlier = "the one before it" if self._store.steps() else "the beginning, as there is no other"
            self._recorder.warn(
                f"the checkpoint of step {step} is damaged ({found}). It was moved to {moved}; going on "
                f"from {earlier}"
            )
        return None

    async def hand_back(self, checkpoint: Checkpoint, site: Site) -> tuple[dict[int, str], dict[int, str]]:
        """Give each node its copy. Returns each rank's local folder and weights file."""
        plan = site.plan
        if checkpoint.parts not in (0, len(plan.ranks)) and self._spec.recipe is None:
            raise InputError(
                f"the checkpoint has a part for each of {checkpoint.parts} ranks, and the job now has "
                f"{len(plan.ranks)}. Resume it with as many ranks as before."
            )
        folders, files, copies = {}, {}, set()
        for rank in plan.ranks:
            part = rank.rank if checkpoint.parts == len(plan.ranks) else 0
            folder = folders[rank.rank] = (
                f"{restore_folder(plan.nodes[rank.node].scratch)}/{self._attempt}-{part}"
            )
            weights = checkpoint.weights_file_of(part)
            files[rank.rank] = f"{folder}/{weights}" if weights else ""
            copies.add((site.nodes[rank.node].leader, part, folder))

        async def copy(leader: Member, part: int, folder: str) -> None:
            async with self._transfers:
                for name, stored in checkpoint.files_of(part).items():
                    with open(checkpoint.path / stored.name, "rb") as source:
                        await transfer.send(leader, source, f"{folder}/{name}")

        await every(itertools.starmap(copy, copies))
        return folders, files


def restore_folder(scratch: str) -> str:
    return f"{scratch}/restore"
