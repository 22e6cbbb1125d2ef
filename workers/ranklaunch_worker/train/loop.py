"""The training loop, the same for every recipe."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import ranklaunch_worker as job
from ranklaunch_worker import session
from ranklaunch_worker.replicas import digest_of
from ranklaunch_worker.saving.saver import Saver
from ranklaunch_worker.saving.schedule import Schedule
from ranklaunch_worker.train import optimizers, preparation, reader, state
from ranklaunch_worker.train.collectives import Group
from ranklaunch_worker.train.data import Loader
from ranklaunch_worker.train.loss_scale import LossScale
from ranklaunch_worker.train.options import Span, in_steps
from ranklaunch_worker.train.params import TrainParams
from ranklaunch_worker.train.progress import Progress
from ranklaunch_worker.train.recipe import Recipe
from ranklaunch_worker.train.runtime import ProfilerWindow
from ranklaunch_worker.train.schedules import Course
from ranklaunch_worker.train.update import Outcome, Update
from ranklaunch_worker.train.validation import Validation

# An overflow or an odd batch costs a step; this many in a row end the run.
MAX_SKIPPED_STEPS = 5


class Trainer:
    def __init__(self, name: str, recipe: Recipe, params: TrainParams, group: Group) -> None:
        self.name, self.recipe, self.params, self.group = name, recipe, params, group
        data = recipe.training_data()
        group.check_equal_size(len(data), "the training data")
        self.loader = Loader(data, params.batch_size, params.seed, group.rank, group.size, params.accumulate)
        self.validation = Validation(recipe, params, group)
        per_epoch = self.loader.steps_per_epoch
        self.course = course = Course(params, params.total_steps(per_epoch), per_epoch)
        self.scale = LossScale(params.loss_scale, params.loss_scale_window)
        self.updates = [Update(goal, course, group, self.scale.is_used) for goal in recipe.goals()]
        self.optimizers = [optimizer for update in self.updates for optimizer in update.optimizers]
        optimizers.check_groups(self.optimizers, params)
        settings = state.Settings(
            recipe=name,
            optimizer=params.optimizer,
            seed=params.seed,
            world_size=group.size,
            global_batch=self.loader.global_batch,
            steps_per_epoch=per_epoch,
            total_steps=course.total,
            loss_scale=params.loss_scale,
        )
        self.state = state.State(recipe.net, self.updates, self.scale, settings, group)
        self.saver = Saver(Schedule.of_the_job())
        log_every = in_steps(params.log_every, per_epoch) if group.rank == 0 else 0
        self.progress = Progress(course.total, per_epoch, self.loader.global_batch, log_every)
        self.skipped = 0  # steps in a row that were not finite; the same on every rank

    @property
    def total_steps(self) -> int:
        return self.course.total - self.state.lead

    def position(self, step: int) -> int:
        """Where the step stands in the data and the schedule: its number, until the global batch changes."""
        return step + self.state.lead

    def run(self) -> None:
        params = self.params
        self.introduce()
        folder = job.latest_checkpoint()
        step = first = self.resume(folder) if folder else self.begin()
        session.total_steps(max(self.total_steps, step))
        steps = range(first + 1, self.total_steps + 1)
        if not steps:
            self.validate(step)
        positions = range(self.position(steps.start), self.position(steps.stop))
        batches = reader.on_device(reader.Batches(self.loader, positions, params.reader_threads), params)
        profiler, spans = ProfilerWindow(params), (params.checkpoint_every, self.saver.schedule.steps)

        with self.saver:
            for step in steps:
                with profiler.around(step):
                    self.train(step, batches)
                if step == first + 1:
                    session.phase("training")  # not earlier: the first step compiles
                self.saver.check()
                last = step == self.total_steps
                saves = last or any(self.is_due(step, every) for every in spans)
                with self.saving(step) if saves else nullcontext():
                    if last or self.is_due(step, params.validate_every):
                        self.validate(step)
                    elif self.is_due(step, params.images_every):
                        self.validation.draw(step)
                        session.phase("training")
                if job.should_stop():
                    if not saves:
                        self.save(step)
                    break
                if saves and not last:
                    session.phase("training")
                self.save_if_timed(step, may_save=not (saves or self.skipped))

        profiler.close()
        session.weights_digest(digest_of(self.recipe.net.trainable_params()), step)

    def train(self, step: int, batches: Iterator[reader.Tensors]) -> None:
        began = time.perf_counter()
        of_step = list(itertools.islice(batches, self.params.accumulate))
        reader_cost = time.perf_counter() - began
        statistics = self.state.statistics.read()
        results = [update(of_step, self.position(step), self.scale.value) for update in self.updates]
        batch_cost = time.perf_counter() - began

        outcome = max(result.outcome for result in results)
        values: dict[str, float] = {}
        for update, result in zip(self.updates[::-1], results[::-1]):  # the last net's `loss` keeps that name
            for name, loss in result.losses.items():
                values[f"{name}/{update.name}" if name in values else name] = loss
        for optimizer in self.optimizers:
            values[f"lr/{optimizer.match}" if optimizer.match else "lr"] = optimizer.course.rate(
                self.position(step)
            )
        if self.scale.is_used:
            values.update(loss_scale=self.scale.value, overflow=float(outcome != Outcome.APPLIED))
        values.update(
            reader_cost=reader_cost,
            compute_cost=batch_cost - reader_cost - sum(result.exchange_seconds for result in results),
            batch_cost=batch_cost,
            ips=self.loader.per_step / batch_cost,
        )
        job.report(step, **values)
        for line in self.progress.lines(step, values, self.state.lead):
            print(line, flush=True)

        if outcome == Outcome.APPLIED:
            self.scale.fitted()
            self.skipped = 0
            return
        self.state.statistics.write(statistics)  # the forward pass may have mixed bad values in
        if outcome == Outcome.BAD_LOSS or not self.scale.overflowed():
            self.count_skipped(step)

    def count_skipped(self, step: int) -> None:
        self.skipped += 1
        if self.skipped == MAX_SKIPPED_STEPS or step == self.total_steps:
            raise state.diverged(
                f"the loss or its gradient has not been finite since step {step - self.skipped + 1}"
            )
        self.group.note(f"step {step} was skipped: the loss or its gradient is not finite")

    def validate(self, step: int) -> None:
        if self.validation.sets:
            self.validation.report(step)
            session.phase("training")

    def save(self, step: int) -> None:
        with self.saving(step):
            pass

    def saving(self, step: int) -> AbstractContextManager[None]:
        if self.skipped:
            self.group.note(f"no checkpoint at step {step}: these weights may have diverged")
            return nullcontext()
        statistics = self.state.gather_statistics()
        return self.saver.saving(step, lambda: self.state.snapshot(step, statistics))

    def save_if_timed(self, step: int, may_save: bool) -> None:
        """Without a collective, since a rank may miss such a save. So each writes its own part."""
        if (place := self.saver.schedule.timed_save(step)) and may_save:
            own = self.state.statistics.read()[None]
            self.saver.save_part(step, lambda: self.state.snapshot(step, own), place)

    def begin(self) -> int:
        preparation.first_weights(self.recipe, self.params, self.group)
        return 0

    def resume(self, folder: Path) -> int:
        """The number of steps that are already done."""
        step, changes = self.state.load(folder, counts_epochs=self.params.steps is None)
        left = "" if step < self.total_steps else "; no step is left, raise params.steps to go on"
        for remark in (f"resuming after step {step}{left}", *changes):
            self.group.note(remark)
        return step

    def introduce(self) -> None:
        params, note = self.params, self.group.note
        count = sum(weight.size for weight in self.recipe.net.trainable_params())
        summary = (
            f"{self.name}: {count:,} trainable parameters; {self.total_steps} steps at a global batch of "
            f"{self.loader.global_batch}, {self.loader.steps_per_epoch} to an epoch"
        )
        print(summary, flush=True)
        held_out = sum(map(self.validation.size, self.validation.sets.values()))
        sizes = f"{len(self.loader.dataset):,} samples for training, {held_out:,} held out"
        note(f"data: {self.recipe.data_credit}; {sizes}" if self.recipe.data_credit else f"data: {sizes}")
        if params.steps is not None and params.epochs is not None:
            note("params.steps overrides params.epochs; set params.steps=null to count in epochs")
        if params.profile and params.profile[0] > self.total_steps:
            note(f"nothing will be profiled: params.profile begins after the last step, {self.total_steps}")

    def is_due(self, step: int, every: Span) -> bool:
        steps = in_steps(every, self.loader.steps_per_epoch)
        return steps > 0 and self.position(step) % steps == 0


def evaluate(recipe: Recipe, params: TrainParams, group: Group) -> None:
    """Validation alone: no training data is read, and no optimizer is built."""
    validation = Validation(recipe, params, group)
    preparation.first_weights(recipe, params, group)
    validation.report(0)
