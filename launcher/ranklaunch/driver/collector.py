"""Checkpoints and images on their way between the nodes and the run folder.

The order is what keeps them safe: transfer and check the hash, fsync, commit the manifest, and only
then prune the older ones and free the node's copy.
"""

import asyncio
import itertools
import math
import os
import shutil
from collections import defaultdict
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ranklaunch.background import every
from ranklaunch.control import events as ev
from ranklaunch.control.retention import to_prune
from ranklaunch.driver import transfer
from ranklaunch.driver.agent_client import AgentClient
from ranklaunch.driver.recorder import Recorder
from ranklaunch.driver.shards import Shard
from ranklaunch.driver.worker_group import WorkerGroup
from ranklaunch.errors import InputError
from ranklaunch.spec.command import placeholders
from ranklaunch.spec.model import JobSpec
from ranklaunch.store import kept
from ranklaunch.store.checkpoints import INDEX, KEPT, SET_ASIDE, Checkpoint, StoredFile
from ranklaunch.store.durable import link_or_copy
from ranklaunch.text import rank_ranges, some_of
from ranklaunch.wire import requests as rq
from ranklaunch.wire.events import CheckpointStaged, ImageStaged
from ranklaunch.wire.messages import AgentPeer

_TRANSFERS_AT_ONCE = 2


@dataclass(frozen=True)
class _Commit:
    order: ev.Commit
    shards: dict[int, Shard]  # by rank
    superseded: list[Shard]


class Collector:
    """For one attempt."""

    def __init__(self, spec: JobSpec, attempt: int, recorder: Recorder) -> None:
        self._spec, self._attempt, self._recorder = spec, attempt, recorder
        self._store = recorder.writer.run.checkpoints
        self._all_ranks_save = spec.checkpoints.ranks == "all"
        self.last_size = 0
        self._has_told_of_nan = False
        self.awaits_loss_after = math.inf  # a checkpoint too many is kept until a finite one has come
        self._shards: defaultdict[int, dict[int, Shard]] = defaultdict(dict)  # by step and rank
        self._last_step: int | None = None
        self._superseded: list[Shard] = []
        self._numbers = itertools.count()
        self._transfers = asyncio.Semaphore(_TRANSFERS_AT_ONCE)
        self._receiving_part = asyncio.Lock()  # in turn, so that each can link what the first has brought
        self._waiting: _Commit | None = None  # the newest, until it begins
        self._committing = asyncio.Lock()
        self._receiving_image = asyncio.Lock()

    async def receive(self, agent: AgentPeer, staged: CheckpointStaged) -> None:
        shard = self.new_shard(staged.step, staged.rank if staged.is_part or self._all_ranks_save else None)
        if staged.in_place:
            shard.index(staged.folder, {entry["name"]: entry["size"] for entry in staged.files})
        async with self._receiving_part if staged.is_part else self._transfers:
            peer = next(iter(self._shards[staged.step].values()), None) if staged.is_part else None
            await shard.fetch(agent, () if staged.in_place else staged.files, staged.origin, peer)
            self.add(staged.rank, staged.step, shard)

    def new_shard(self, step: int, rank: int | None = None, **facts: object) -> Shard:
        """`rank` is None if it is the checkpoint's only one."""
        return Shard(self._new_folder(step), rank, facts)

    def add(self, rank: int, step: int, shard: Shard) -> None:
        if earlier := self._shards[step].get(rank):
            self._superseded.append(earlier)
        self._shards[step][rank] = shard

    def commit(self, order: ev.Commit) -> Coroutine[Any, Any, None]:
        """Takes the shards as they are now. With `ranks: all` they stay, in case one is saved again."""
        shards = dict(self._shards[order.step])
        if self._all_ranks_save:
            done = [step for step in self._shards if step == self._last_step != order.step]
        else:  # with what is left of a timed save that a rank has missed
            done = [step for step in self._shards if step <= order.step]
        for step in done:
            self._superseded += self._shards.pop(step).values()
        self._last_step = order.step
        superseded, self._superseded = self._superseded, []
        # When all ranks save a step again, each shard orders a commit of all shards. One that waits will do.
        if self._all_ranks_save and self._waiting and self._waiting.order == order:
            self._waiting.shards.update(shards)
            self._waiting.superseded.extend(superseded)
            return asyncio.sleep(0)
        self._waiting = _Commit(order, shards, superseded)
        return self._commit(self._waiting)

    async def _commit(self, commit: _Commit) -> None:
        order = commit.order
        async with self._committing:
            if self._waiting is commit:
                self._waiting = None
            coming = [file for shard in commit.shards.values() for file in shard.files]
            await self._spare([SET_ASIDE if order.set_aside else str(order.step)], coming)
            size = await asyncio.to_thread(self._put_in_place, commit)
            if order.set_aside:
                return
            self.last_size = size
            self._recorder.event("checkpoint", step=order.step, bytes=size)
            self._recorder.scores.committed(order.step)
            self._recorder.rescore()
            await self._prune(is_training=True)

    async def prune(self, is_training: bool) -> None:
        async with self._committing:
            await self._prune(is_training)

    async def _prune(self, is_training: bool) -> None:
        doomed = self._to_prune(is_training)
        await self._spare(list(map(str, doomed)))
        for step in doomed:
            await asyncio.to_thread(self._store.prune, step)

    def withdraw_from(self, first: float) -> None:
        """Those that a NaN has, or may have, reached."""
        if steps := [step for step in self._store.steps() if step >= first]:
            for step in steps:
                self._store.quarantine(step, "nan")
            self._recorder.rescore()
            self._recorder.tell(
                f"the NaN may be in the checkpoint of step {rank_ranges(steps)}: moved to checkpoints/nan-*"
            )

    def _to_prune(self, is_training: bool) -> list[int]:
        steps, nans = self._store.steps(), self._recorder.nans
        doomed = to_prune(self._spec.checkpoints, steps, self._recorder.scores.by_step)
        good = nans.steps_to_keep(steps, is_training)
        is_held = not nans.since and good.intersection(doomed)
        self.awaits_loss_after = min(step for step in steps if step > max(good)) if is_held else math.inf
        if nans.since and good.intersection(doomed) and not self._has_told_of_nan:
            self._has_told_of_nan = True
            self._recorder.warn(
                f"the loss of rank {nans.since['rank']} has not been finite since step {nans.since['step']}. "
                f"The checkpoint of step {max(good)} is from before that, and will not be pruned."
            )
        return [step for step in doomed if step not in good]

    async def _spare(self, leaving: list[str], coming: Sequence[StoredFile] = ()) -> None:
        is_needed = self._spec.checkpoints.watch and any((self._store.root / n).exists() for n in leaving)
        if is_needed and (names := await asyncio.to_thread(kept.spare, self._store, leaving, coming)):
            self._recorder.tell(f"no newer file replaces {some_of(names)}, so it stays in checkpoints/{KEPT}")

    def _put_in_place(self, commit: _Commit) -> int:
        """Returns the checkpoint's size."""
        step, shards = commit.order.step, list(commit.shards.values())
        files = [file for shard in shards for file in shard.files]
        is_sharded = shards[0].rank is not None
        facts = {"step": step, "attempt": self._attempt, "parts": len(shards) if is_sharded else 0}
        folder = shards[0].folder
        if is_sharded:
            folder = self._new_folder(step)
            for shard in shards:
                shutil.copytree(shard.folder, folder, copy_function=link_or_copy, dirs_exist_ok=True)
        self._store.commit(folder, files, facts | shards[0].facts, commit.order.set_aside)
        for shard in commit.superseded:
            shutil.rmtree(shard.folder, ignore_errors=True)
        return sum(shard.size for shard in shards)

    def _new_folder(self, step: int) -> Path:
        return self._store.incoming(f"{step}-{self._attempt}-{next(self._numbers)}")

    async def receive_image(self, agent: AgentPeer, staged: ImageStaged) -> None:
        rank, step, entry = staged.rank, staged.step, staged.file
        run, name = self._recorder.writer.run, self._recorder.secrets.hide(entry["name"])
        target = run.image_file(self._attempt, rank, step, name)
        async with self._receiving_image:
            await transfer.fetch(agent, entry, target)
        file = str(target.relative_to(run.path))
        self._recorder.event("image", attempt=self._attempt, rank=rank, step=step, name=name, file=file)
        await agent.ask(rq.Remove([entry["source"]]))

    async def discard_incomplete(self) -> None:
        await asyncio.to_thread(self._store.recover)

    async def newest_whole(self) -> Checkpoint | None:
        for step in reversed(self._store.steps()):
            found = await asyncio.to_thread(self._store.examine, step)
            if isinstance(found, Checkpoint):
                return found
            if (self._store.root / str(step) / INDEX).exists():  # its trainer prunes as it likes
                self._recorder.tell(f"passing over the checkpoint of step {step}: {found}")
                continue
            moved = self._store.quarantine(step)
            earlier = "the one before it" if self._store.steps() else "the beginning, as there is no other"
            self._recorder.warn(
                f"the checkpoint of step {step} is damaged ({found}). It was moved to {moved}; going on "
                f"from {earlier}"
            )
        return None

    async def hand_back(
        self, checkpoint: Checkpoint, group: WorkerGroup
    ) -> tuple[dict[int, str], dict[int, str]]:
        """Give each node its copy. Returns each rank's local folder and weights file.

        One that has a home is not copied here; see `driver.folders`.
        """
        plan = group.plan
        if checkpoint.parts not in (0, len(plan.ranks)) and self._spec.recipe is None:
            raise InputError(
                f"the checkpoint has a part for each of {checkpoint.parts} ranks, and the job now has "
                f"{len(plan.ranks)}. Resume it with as many ranks as before."
            )
        folders, files, copies, shards = {}, {}, set(), _by_shard(checkpoint)
        weights = [shard.weights_files_of(number) for number, shard in enumerate(shards)]
        used = placeholders(self._spec.run or []) + placeholders(self._spec.resume_args or [])
        if len(weights[0]) > 1 and "checkpoint.file" in used:
            self._recorder.warn(
                f"${{checkpoint.file}} could be {some_of(weights[0])}, and is the first, the largest. Narrow "
                "checkpoints.watch to one of them, or let the script choose within ${checkpoint.dir}."
            )
        for rank in plan.ranks:
            shard = rank.rank if checkpoint.parts == len(plan.ranks) else 0
            node = plan.nodes[rank.node]
            home = checkpoint.home and os.path.normpath(os.path.join(node.workdir, checkpoint.home))
            folder = folders[rank.rank] = home or f"{restore_folder(node.scratch)}/{self._attempt}-{shard}"
            files[rank.rank] = f"{folder}/{weights[shard][0]}" if weights[shard] else ""
            if not home:
                copies.add((group.agents[rank.node], shard, folder))

        async def copy(agent: AgentClient, shard: int, folder: str) -> None:
            async with self._transfers:
                for name, stored in shards[shard].files_of(shard).items():
                    with open(checkpoint.path / stored.name, "rb") as source:
                        await transfer.send(agent, source, f"{folder}/{name}")

        await every(itertools.starmap(copy, copies))
        return folders, files


def _by_shard(checkpoint: Checkpoint) -> list[Checkpoint]:
    """Each lists only one shard's files, so that no rank searches those of all."""
    if not checkpoint.parts:
        return [checkpoint]
    files = defaultdict(list)
    for file in checkpoint.files:
        files[file.name.partition("/")[0]].append(file)
    return [replace(checkpoint, files=tuple(files[f"rank_{shard}"])) for shard in range(checkpoint.parts)]


def restore_folder(scratch: str) -> str:
    return f"{scratch}/restore"
