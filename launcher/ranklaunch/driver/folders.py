"""Checkpoints that are folders: taking each once all its nodes have finished it, and putting one back."""

import asyncio
import math
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import PurePosixPath

from ranklaunch.background import a_few_at_a_time, every
from ranklaunch.control.saves import JoinedSave
from ranklaunch.driver import transfer
from ranklaunch.driver.agent_client import AgentClient
from ranklaunch.driver.collector import Collector
from ranklaunch.driver.orders import watch_order
from ranklaunch.driver.recorder import Recorder
from ranklaunch.driver.worker_group import WorkerGroup
from ranklaunch.errors import DiskFull, LaunchError
from ranklaunch.layouts import kind_of
from ranklaunch.store.checkpoints import INDEX, Checkpoint, WatchedSave
from ranklaunch.wire import requests as rq
from ranklaunch.wire.saves import SaveId

Commit = Callable[[int], Awaitable[None]]


class Folders:
    """For one attempt."""

    def __init__(self, attempt: int, group: WorkerGroup, recorder: Recorder, collector: Collector) -> None:
        self._attempt, self._group, self._recorder, self._collector = attempt, group, recorder, collector
        self._policy, self._store = group.spec.checkpoints, recorder.writer.run.checkpoints
        self._taken: dict[SaveId, float] = {}  # when each was marked whole
        self._last: JoinedSave | None = None
        self._usual_count = 0  # of files
        group.code.saves = watch_order(group.spec, recorder, group.spec.workdir)
        self._turn = asyncio.Lock()
        self._is_awaited = self._has_marks = False
        self._told: set[str] = set()

    async def watch(self) -> None:
        """From now on, what changes is this attempt's."""
        await every(
            agent.ask(
                rq.WatchFolders(watch_order(self._group.spec, self._recorder, node.workdir, agent.clock_lead))
            )
            for agent, node in zip(self._group.agents, self._group.plan.nodes, strict=True)
        )

    async def collect(self, commit: Commit, is_over: bool = False, ended_well: bool = False) -> None:
        """Take the new ones that are whole. `is_over` says that no rank is left."""
        if self._is_awaited and not is_over:
            return  # that call will see the same
        self._is_awaited = True
        async with self._turn:
            self._is_awaited = False
            try:
                new = [save for save in await self._look() if self._is_untaken(save)]
            except LaunchError as error:  # a network disk may come back
                return self._warn_once(f"the checkpoint folders cannot be read: {error}")
            for save in new[-self._policy.keep - 1 :]:  # if we fall behind, the rest would be pruned at once
                if self._is_whole(save, is_over, has_moved_on=ended_well or save is not new[-1]):
                    await self._take(save, commit)
                elif is_over and save is new[-1]:
                    remedy = (
                        "" if self._last else " If it is, name the file that marks it in checkpoints.done."
                    )
                    self._recorder.warn(f"{_name(save)} is not whole, so it is no checkpoint.{remedy}")

    async def before_restart(self, commit: Commit) -> None:
        """Of the saves after the newest checkpoint, take the whole ones, and move the rest out of sight."""
        saves = await self._own_saves()
        unfinished = {save.id for save in saves if not all(view.is_closed for view in save.seen)}
        for step in self._store.steps() if saves and self._policy.in_place else ():
            found = self._store.examine(step, read_contents=False)
            is_index = (self._store.root / str(step) / INDEX).exists()
            if is_index and (isinstance(found, str) or _id_of(found) in unfinished):
                self._store.prune(step)  # its trainer has pruned it, or was writing over it
        newest = next(reversed(self._store.whole()), None)
        self._usual_count = newest.save.file_count if newest and newest.save else 0
        for save in saves:
            if _is_later(save, newest) and self._is_sound(save):
                await self._take(save, commit)

    async def hand_back(self, checkpoint: Checkpoint | None) -> None:
        """To where its trainer wrote it, on every node. A file that is still there is not sent."""
        for save in await self._own_saves():
            folder = PurePosixPath(save.id.folder)
            holds_more = save.id.tag or not any(map(str.isdigit, folder.name))
            names = list(save.sizes) if holds_more else [folder.name]
            if not names or not _is_later(save, checkpoint) or self._is_sound(save):
                continue
            if checkpoint is None and any(view.pointers for view in save.seen):  # else its own replace them
                names += save.pointers
            aside = rq.MoveAside(str(folder if holds_more else folder.parent), names, self._attempt)
            places = [await agent.ask(aside) for agent in self._group.agents]
            why = "may hold the NaN" if self._may_hold_nan(save) else "is no whole checkpoint"
            self._recorder.warn(f"{_name(save)} {why}, and was moved to {places[0]}")
        if checkpoint and checkpoint.home:
            stored = {name: file for name, file in checkpoint.files_of(0).items() if name != INDEX}
            room = rq.MakeRoom(
                checkpoint.home, {n: (f.size, f.sha256) for n, f in stored.items()}, self._attempt
            )

            async def fill(agent: AgentClient, workdir: str, names: list[str]) -> None:
                for name in names:
                    with open(checkpoint.path / stored[name].name, "rb") as source:
                        await transfer.send(agent, source, os.path.join(workdir, room.home, name))

            agents, workdirs = self._group.agents, [node.workdir for node in self._group.plan.nodes]
            missing = await every(agent.ask(room) for agent in agents)
            await fill(agents[0], workdirs[0], missing[0])
            if missing[0]:  # on a shared disk, the others now have them too
                missing[1:] = await every(agent.ask(room) for agent in agents[1:])
            await a_few_at_a_time(map(fill, agents[1:], workdirs[1:], missing[1:]), count=2)

    async def _look(self) -> list[JoinedSave]:
        """Oldest first."""
        views = await every(agent.ask(rq.LookAtFolders()) for agent in self._group.agents)
        saves = (JoinedSave(id_, [view.get(id_) for view in views]) for id_ in set[SaveId]().union(*views))
        return sorted(saves, key=lambda save: (save.named_step or 0, save.modified))

    async def _own_saves(self) -> list[JoinedSave]:
        own, pauses = [], self._recorder.writer.run.pauses()
        for save in await self._look():
            modified = save.modified - self._group.agents[0].clock_lead
            if any(ended < modified < resumed for ended, resumed in pauses):
                self._warn_once(
                    f"{_name(save)} was written while this run was not running, and is left alone"
                )
            else:
                own.append(save)
        return own

    def _is_untaken(self, save: JoinedSave) -> bool:
        is_behind = self._last and save.modified < self._last.modified and save.id != self._last.id
        return save.is_new and save.marked_at > self._taken.get(save.id, -math.inf) and not is_behind

    def _may_hold_nan(self, save: JoinedSave) -> bool:
        first = self._recorder.nans.first_to_avoid(self._store.steps())
        return first < math.inf and (save.step is None or save.step >= first)

    def _is_sound(self, save: JoinedSave) -> bool:
        """Of one that nobody watched. With several disks, a node that held some of its files may be gone."""
        sees_all = save.is_shared and (self._policy.in_place or self._group.wanted_nodes == 1)
        return sees_all and not self._may_hold_nan(save) and self._is_whole(save, True, has_moved_on=False)

    def _is_whole(self, save: JoinedSave, is_over: bool, has_moved_on: bool) -> bool:
        if not save.sizes or not all(view.is_closed if is_over else view.is_quiet for view in save.seen):
            return False
        is_marked = save.is_marked(len(self._group.plan.ranks), self._policy.done)
        self._has_marks = self._has_marks or is_marked is not None
        if is_marked is None and has_moved_on and not self._has_marks:
            self._warn_once(
                f"no file marks {_name(save)} whole, so each folder is taken only once the next begins. Name "
                "the file that the script writes last in checkpoints.done."
            )
            return True
        return bool(is_marked) and (has_moved_on or len(save.sizes) >= self._usual_count)

    async def _take(self, save: JoinedSave, commit: Commit) -> None:
        steps, agents = self._store.steps(), self._group.agents
        step = max(steps, default=0) + 1 if save.step is None else save.step
        shard = self._collector.new_shard(
            step, home=save.home, save=vars(WatchedSave(*save.id, save.modified, len(save.sizes)))
        )
        try:
            if self._policy.in_place:
                if not save.is_shared:
                    raise LaunchError("the nodes do not see the same files there")
                home = os.path.join(self._group.plan.nodes[0].workdir, save.home)
                shard.index(home, {save.name_at_home(name): size for name, size in save.sizes.items()})
            else:
                by_node: defaultdict[int, dict[str, int]] = defaultdict(dict)
                for name, node in save.owners.items():
                    by_node[node][name] = save.sizes[name]
                for agent, own in ((agents[node], own) for node, own in by_node.items()):
                    offered = await agent.ask(rq.OfferSave(save.id, list(own)))
                    if changed := [entry["name"] for entry in offered if entry["size"] != own[entry["name"]]]:
                        raise LaunchError(f"{changed[0]} changed")
                    await shard.fetch(
                        agent, [one | {"name": save.name_at_home(one["name"])} for one in offered]
                    )
                    await agent.ask(rq.OfferSave(save.id, []))  # so that it closes them
            for name, text in save.pointers.items():
                shard.write(name, text)
        except LaunchError as error:  # such as when its trainer has pruned it
            if isinstance(error, DiskFull):
                raise
            return self._warn_once(f"{_name(save)} was not stored: {error}")
        self._taken[save.id], self._last, self._usual_count = save.marked_at, save, len(save.sizes)
        self._collector.add(0, step, shard)
        await commit(step)

    def _warn_once(self, text: str) -> None:
        if kind_of(text) not in self._told:
            self._told.add(kind_of(text))
            self._recorder.warn(text)


def _is_later(save: JoinedSave, checkpoint: Checkpoint | None) -> bool:
    if checkpoint is None or (checkpoint.save is None and save.named_step is None):
        return checkpoint is None
    if checkpoint.save and (_id_of(checkpoint) == save.id or save.named_step is None):
        return _id_of(checkpoint) != save.id and save.modified > checkpoint.save.modified
    return (save.named_step or 0) > checkpoint.step


def _id_of(checkpoint: Checkpoint) -> SaveId | None:
    return SaveId(checkpoint.save.folder, checkpoint.save.tag) if checkpoint.save else None


def _name(save: JoinedSave) -> str:
    return f"the save {save.id.tag} in {save.id.folder}" if save.id.tag else save.id.folder
