"""A script's training, which the launcher saves and restores: one or more loops, one after another.

A loop is a call of `Model.train` or of `job.steps`. After a restart the script runs from its first line, so
the loops that had ended are passed over, and the one that was under way goes on at its next batch.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import pickle
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ranklaunch_worker import checkpoints, protocol, session
from ranklaunch_worker.saving import randomness
from ranklaunch_worker.saving.saver import Saver
from ranklaunch_worker.saving.schedule import AUTO, Place, Schedule
from ranklaunch_worker.saving.state import Misfit, Snapshot, State
from ranklaunch_worker.session import UsageError

FORMAT = 1
HEADER, _EXTRAS = "training.json", "extras.pkl"


@dataclass
class Position:
    loop: int = 0
    step: int = 0  # over all loops
    done: int = 0  # the steps of this loop
    epoch: int = 0  # whole ones, in this loop
    index: int = 0  # the batches of this epoch
    seconds: float = 0.0  # that this loop has trained
    has_ended_early: bool = False


@dataclass(frozen=True)
class Shape:
    """What a position depends on."""

    ranks: int
    epoch_length: int | None
    initial_epoch: int
    epochs: int


@functools.cache
def of_this_process() -> Training | None:
    """None without a launcher, or where an earlier program of the rank's command has trained."""
    if session.channel is None:
        return None
    if os.environ.get(protocol.SAVE_EVERY_VARIABLE) == protocol.NEVER:
        raise UsageError("job.steps saves and restores by itself. Remove checkpoints.watch from the spec.")
    try:
        (session.channel.folder / "saves-its-training").touch(exist_ok=False)
    except FileExistsError:
        session.warn(
            f"{os.path.basename(sys.argv[0])} is not saved, since an earlier program of `run` is. After a "
            "fault it starts over. Make it a job of its own."
        )
        return None
    return Training()


class Training:
    def __init__(self) -> None:
        session.is_saved_by_us = True
        session.send("saved_by_us")
        self.saver = Saver(Schedule.of_the_job(os.environ.get(protocol.DRILL_EVERY_VARIABLE, AUTO)))
        self.at = Position()
        self.is_in_a_loop = False
        self.is_catching_up = False  # the script runs between loops that are passed over
        self.evaluations: list[bytes] = []  # what `Model.eval` has returned between the loops
        self.opened_with: randomness.States = {}  # when the data was opened
        self._state = State()
        self._folder = checkpoints.latest_checkpoint()
        self._saved: Position | None = None  # until it is restored
        if self._folder:
            self._read(self._folder)
        self._stored_step = self._saved.step if self._saved else 0

    def begin(self, owners: Iterable[Any], shape: Shape, dataset: object) -> bool:
        """False if this loop is to be passed over. Else `at` says where its data is to go on."""
        self._state.use(owners)
        self._shape, self._dataset, saved = shape, dataset, self._saved
        step = max(self.at.step, shape.initial_epoch * (shape.epoch_length or 0))
        self.at = Position(self.at.loop + 1, step)
        if saved is None:
            return True
        self.is_catching_up = self.at.loop < saved.loop
        if self.is_catching_up:
            session.note(
                "passing over the loops that had ended; the code between them runs again, on later weights"
            )
            self._restore_state(is_strict=False)
            return False
        self._check_shape()
        self.at = saved
        if saved.has_ended_early or saved.epoch >= shape.epochs:
            self.restore()
            return False
        randomness.restore(self.opened_with, dataset)
        return True

    @property
    def must_restore(self) -> bool:
        return self._saved is not None

    def restore(self, but_for: Iterable[str] = ()) -> None:
        """Once the data is in place. `but_for` names the generators that belong to its pipeline."""
        self._restore_state(is_strict=True)
        states = {name: state for name, state in self._random_states.items() if name not in but_for}
        randomness.restore(states, self._dataset)
        session.note(f"resuming after step {self.at.step}")
        self._saved = session.unfinished = None

    def restore_again(self) -> None:
        self._restore_state(is_strict=True)

    @contextlib.contextmanager
    def looping(self) -> Iterator[None]:
        self.is_in_a_loop, self._counted_at = True, time.monotonic()
        try:
            with self.saver:
                yield
        finally:
            self.is_in_a_loop = False

    def count(self, steps: int) -> None:
        at, now = self.at, time.monotonic()
        at.step, at.done, at.index = at.step + steps, at.done + steps, at.index + steps
        at.seconds, self._counted_at = at.seconds + now - self._counted_at, now

    def between_steps(self) -> None:
        """Save if that is due. On a stop the script ends here, so that it takes no half for the whole."""
        self.saver.check()
        schedule, at = self.saver.schedule, self.at
        place = schedule.timed_save(at.step)
        is_stop = session.should_stop()
        if is_stop or (schedule.steps and at.step // schedule.steps > self._stored_step // schedule.steps):
            place = Place(in_run_folder=True, on_node=schedule.is_auto)
        if place and at.done:
            self._save(place)
        if is_stop:
            raise SystemExit(0)

    def end(self, is_early: bool = False) -> None:
        self.at.has_ended_early = is_early
        self._save(Place(in_run_folder=True, on_node=False))

    def _save(self, place: Place) -> None:
        if self.at.step > self._stored_step:
            self.saver.save_part(self.at.step, self._snapshot, place)
            self._stored_step = self.at.step if place.in_run_folder else self._stored_step

    def _snapshot(self) -> Snapshot:
        snapshot = self._state.snapshot()
        header = {"format": FORMAT, "position": asdict(self.at), "shape": asdict(self._shape)}
        snapshot.files[HEADER] = json.dumps(header, indent=2).encode() + b"\n"
        now = randomness.states(self._dataset)
        snapshot.files[_EXTRAS] = pickle.dumps((now, self.opened_with, self.evaluations))
        return snapshot

    def _read(self, folder: Path) -> None:
        if not (folder / HEADER).exists():
            raise UsageError(
                "the run's checkpoint was written by the script, so the launcher cannot go on from it. "
                "Resume without checkpoints.every and job.steps, or start a new run."
            )
        header = json.loads((folder / HEADER).read_text())
        if header["format"] != FORMAT:
            raise UsageError(
                f"the checkpoint has format {header['format']}, and this version reads format {FORMAT}. "
                "Resume with the version of ranklaunch that wrote it."
            )
        self._saved, self._saved_shape = Position(**header["position"]), Shape(**header["shape"])
        session.unfinished = (
            "the script has ended before the loop that its checkpoint is of, since the code between its "
            "loops decided otherwise on the later weights. Train in one call of job.steps or Model.fit, and "
            "keep what decides in `state` or in a callback."
        )
        self._random_states, self.opened_with, self.evaluations = pickle.loads(
            (folder / _EXTRAS).read_bytes()
        )

    def _check_shape(self) -> None:
        old, new = self._saved_shape, self._shape
        if old.initial_epoch != new.initial_epoch:
            raise resumes_by_itself()
        for what, was, now in (
            ("ranks", old.ranks, new.ranks),
            ("steps in an epoch", old.epoch_length, new.epoch_length),
        ):
            if was != now:
                raise _misfit(f"it had {was} {what}, and now there are {now}")
        if old.epochs != new.epochs:
            session.warn(
                f"the training had {old.epochs} epochs, and now has {new.epochs}, counted from its start"
            )

    def _restore_state(self, is_strict: bool) -> None:
        assert self._folder is not None
        try:
            self._state.restore(self._folder, is_strict)
        except Misfit as error:
            raise _misfit(str(error)) from None


def resumes_by_itself() -> UsageError:
    return UsageError(
        "the script seeks its own place to resume at, and so does checkpoints.every. Remove one of the two."
    )


def _misfit(cause: str) -> UsageError:
    return UsageError(
        f"the checkpoint does not fit this training ({cause}). Resume with the net, data and settings that "
        "it was written with, or start a new run."
    )
