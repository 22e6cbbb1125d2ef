"""Announcing a rank's checkpoints: those that it hands in, and the files that are watched."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from ranklaunch import files
from ranklaunch.agent.checkpoints.watch import CheckpointWatch
from ranklaunch.agent.output.step_counter import StepCounter
from ranklaunch.agent.ranks.process import GuardedProcess
from ranklaunch.wire import events as ev
from ranklaunch.wire.messages import Problem
from ranklaunch_worker import checkpoints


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
        self._queue: asyncio.Queue[tuple[int, Path, str | None] | None] = asyncio.Queue()

    def add(self, step: int, folder: str) -> None:
        self._queue.put_nowait((step, self._staging / folder, None))

    def close(self) -> None:
        """Lets `announce` return, after those that are waiting."""
        self._queue.put_nowait(None)

    def note_step(self, step: int, when: float) -> None:
        if self._watch:
            self._watch.note_step(step, when)

    async def look_before_signal(self) -> None:
        """The last chance to see which files are closed."""
        if self._watch:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self._watch.look_before_signal)

    async def watch_files(self, process: GuardedProcess, counter: StepCounter) -> None:
        """Until the process is gone."""
        watch = self._watch
        while watch:
            ending = process.ending if process.gone else None
            try:
                finished = await asyncio.to_thread(watch.finished_files, ending["code"] if ending else None)
                for path, version in finished.items():
                    if not ending and len(list(self._staging.iterdir())) >= checkpoints.BACKLOG:
                        break
                    step = watch.step_of(path, version, counter)
                    if staged := await asyncio.to_thread(watch.stage, path, version, step, self._staging):
                        self._queue.put_nowait((step, *staged))
            except OSError as error:
                self._tell(ev.StorageFailed(*self._who, "copying a checkpoint file", Problem.of(error)))
                return
            if ending:
                self._tell(ev.WatchEnded(*self._who, watch.matched))
                return
            await asyncio.sleep(0.25)

    async def announce(self) -> None:
        while staged := await self._queue.get():
            step, folder, origin = staged
            left_out: list[str] = []
            try:
                entries = await asyncio.to_thread(files.describe_folder, folder, left_out.append)
                self._tell(ev.CheckpointStaged(*self._who, step, str(folder), entries, origin, left_out))
            except OSError as error:
                self._tell(ev.StorageFailed(*self._who, "reading a checkpoint", Problem.of(error)))
