"""Checkpoints that are written while training goes on."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, Protocol

from ranklaunch_worker import checkpoints, session
from ranklaunch_worker.saving.schedule import Place, Schedule


class Snapshot(Protocol):
    """The state after a step, in the host's memory. Any thread may use it: it calls no framework."""

    def check(self) -> None:
        """Raise if it is not worth keeping."""

    def write(self, folder: Path) -> None: ...


class Saver:
    """One at a time. Leaving its block waits for the last one, also after an error."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._thread = ThreadPoolExecutor(1, "saver")
        self._writing: Future[None] | None = None

    def __enter__(self) -> Saver:
        return self

    def __exit__(self, *error: object) -> None:
        if self._writing:
            session.phase("saving")
            self._wait()
            session.phase("training")

    @contextmanager
    def saving(self, step: int, take: Callable[[], Snapshot]) -> Iterator[None]:
        """By the ranks that `checkpoints.ranks` names. The block may score it before it is handed over."""
        scored = threading.Event()
        try:
            if session.keeps_checkpoints():
                self._begin(step, take, None, scored)
            yield
        finally:
            scored.set()

    def save_part(self, step: int, take: Callable[[], Snapshot], place: Place) -> None:
        """This rank's part of a save that every rank makes."""
        self._begin(step, take, place, None)
        if place.in_run_folder:
            session.phase("training")

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._writing and self._writing.done():
            self._wait()

    def _begin(
        self, step: int, take: Callable[[], Snapshot], place: Place | None, scored: threading.Event | None
    ) -> None:
        if place is None or place.in_run_folder:
            session.phase("saving")
            checkpoints.wait_for_room()
        began = time.perf_counter()
        self._wait()  # the next snapshot takes the last one's memory
        snapshot = take()
        pause = time.perf_counter() - began

        def write() -> None:
            began = time.thread_time()
            snapshot.check()
            try:
                with checkpoints.staged_part(step, *place) if place else checkpoints.staged(step) as folder:
                    snapshot.write(folder)
                    if scored:
                        scored.wait()
            except OSError as error:
                if place is None or place.in_run_folder:
                    raise
                session.warn(f"a save on the node failed: {error.strerror}. Give TMPDIR more room.")
            self.schedule.cost = pause + time.thread_time() - began

        self._writing = self._thread.submit(write)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
