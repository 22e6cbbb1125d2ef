"""Checkpoints that are written while training goes on."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from ranklaunch_worker import checkpoints, session
from ranklaunch_worker.train.state import Snapshot, State


class Saver:
    """One at a time. Leaving its block waits for the last one, also after an error."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._thread = ThreadPoolExecutor(1, "saver")
        self._writing: Future[None] | None = None

    def __enter__(self) -> Saver:
        return self

    def __exit__(self, *error: object) -> None:
        with self._thread:
            if self._writing:
                session.phase("saving")
                self._wait()
                session.phase("training")

    @contextmanager
    def saving(self, step: int) -> Iterator[None]:
        """Save the state as it is now. It is handed over only after the block, which may report its score.

        A collective: ranks that write nothing must call it too.
        """
        statistics = self._state.gather_statistics()
        scored = threading.Event()
        try:
            if session.keeps_checkpoints():
                session.phase("saving")
                self._wait()  # the next snapshot takes the last one's memory
                checkpoints.wait_for_room()
                self._writing = self._thread.submit(_write, self._state.snapshot(step, statistics), scored)
            yield
        finally:
            scored.set()

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._writing and self._writing.done():
            self._wait()

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()


def _write(snapshot: Snapshot, scored: threading.Event) -> None:
    if not snapshot.is_finite():
        raise diverged(
            f"the net or its optimizer holds values that are not finite after step {snapshot.step}"
        )
    with checkpoints.staged(snapshot.step) as folder:
        snapshot.write(folder)
        scored.wait()


def diverged(cause: str) -> FloatingPointError:
    return FloatingPointError(f"{cause}: lower params.lr or params.loss_scale, or raise params.warmup")
