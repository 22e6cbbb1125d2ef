"""Announcing a rank's checkpoints: those that it hands in, and the files that are watched."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path

from ranklaunch import files
from ranklaunch.agent.checkpoints.watch import CheckpointWatch
from ranklaunch.agent.output.step_counter import StepCounter
from ranklaunch.agent.ranks.process import GuardedProcess
from ranklaunch.text import some_of
from ranklaunch.wire import events as ev
from ranklaunch.wire.messages import Problem
from ranklaunch_worker import checkpoints

_COUNTED = (
    "neither the log nor their names tell the steps of the watched files, so the saves are numbered in their "
    "order. metrics.patterns can read a `step` from the log."
)


class Staging:
    """Checkpoints wait in its folder until the driver has fetched them."""

    def __init__(
        self,
        who: tuple[int, int],
        folder: Path,
        watch: CheckpointWatch | None,
        tell: Callable[[ev.RankEvent], None],
    ) -> None:
        self._who, self._staging, self._watch, self._tell = who, folder, watch, tell
        self._queue: asyncio.Queue[Callable[[], ev.CheckpointStaged] | None] = asyncio.Queue()

    def add(self, step: int, folder: str, is_part: bool) -> None:
        self._queue.put_nowait(functools.partial(self._handed_in, step, self._staging / folder, is_part))

    def close(self) -> None:
        """Lets `announce` return, after those that are waiting."""
        self._queue.put_nowait(None)

    def note_step(self, step: int, when: float) -> None:
        if self._watch:
            self._watch.steps.note(step, when)

    async def look_before_signal(self) -> None:
        """The last chance to see which files are closed."""
        if self._watch:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self._watch.look_before_signal)

    async def watch_files(self, process: GuardedProcess, counter: StepCounter) -> None:
        """Until the process is gone."""
        watch, has_told = self._watch, False
        while watch:
            ending, began = process.ending if process.gone else None, time.monotonic()
            try:
                code = ending["code"] if ending else None
                saves = await asyncio.to_thread(watch.saves_to_stage, code, counter)
                looked = time.monotonic() - began
                for save in saves:
                    if not ending and len(list(self._staging.iterdir())) >= checkpoints.BACKLOG:
                        break
                    if staged := await asyncio.to_thread(watch.stage, save, self._staging):
                        self._queue.put_nowait(functools.partial(self._watched, save.step, *staged))
            except OSError as error:
                self._tell(ev.StorageFailed(*self._who, "copying a checkpoint file", Problem.of(error)))
                return
            if watch.counts_saves and not has_told:
                has_told = True
                self._tell(ev.Remark(*self._who, _COUNTED))
            if ending:
                if half := watch.held_back:
                    names = some_of([path.name for path in half.files])
                    text = f"the save of step {half.step} has only {names}, fewer files than those before it"
                    text += ", so it is no checkpoint"
                    self._tell(ev.Remark(*self._who, text, is_warning=True))
                self._tell(ev.WatchEnded(*self._who, watch.matched))
                return
            await asyncio.sleep(0.25)
            next_look = began + min(30, 20 * looked)  # a large tree is scanned less often
            while not process.gone and time.monotonic() < next_look:
                await asyncio.sleep(0.25)

    async def announce(self) -> None:
        while describe := await self._queue.get():
            try:
                self._tell(await asyncio.to_thread(describe))
            except OSError as error:
                self._tell(ev.StorageFailed(*self._who, "reading a checkpoint", Problem.of(error)))

    def _handed_in(self, step: int, folder: Path, is_part: bool) -> ev.CheckpointStaged:
        left_out: list[str] = []
        entries = files.describe_folder(folder, left_out.append)
        return ev.CheckpointStaged(*self._who, step, str(folder), entries, None, left_out, is_part=is_part)

    def _watched(self, step: int, folder: Path, origin: str, names: list[str]) -> ev.CheckpointStaged:
        in_place = bool(self._watch and self._watch.order.in_place)
        entries, problems = files.describe_all(
            ((folder / name, name) for name in names), -1 if in_place else math.inf
        )
        return ev.CheckpointStaged(*self._who, step, str(folder), entries, origin, problems, in_place)
