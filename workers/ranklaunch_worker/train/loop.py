"""The training loop, the same for every recipe."""

from __future__ import annotations

import ranklaunch_worker as job
from ranklaunch_worker import session
from ranklaunch_worker.replicas import digest_of
from ranklaunch_worker.train import optimizers
from ranklaunch_worker.train.collectives import Group
from ranklaunch_worker.train.data import Loader
from ranklaunch_worker.train.params import TrainParams
from ranklaunch_worker.train.recipe import Recipe
from ranklaunch_worker.train.schedules import learning_rate
from ranklaunch_worker.train.state import Settings, State
from ranklaunch_worker.train.update import Update
from ranklaunch_worker.train.validation import Validation

# An overflow or an odd batch costs a step; this many in a row end the run.
MAX_SKIPPED_STEPS = 5


class Trainer:
    def __init__(self, name: str, recipe: Recipe, params: TrainParams, group: Group) -> None:
        self.name = name
        self.recipe = recipe
        self.params = params
        self.group = group
        self.loader = Loader(recipe.training_data, params.batch_size, params.seed, group.rank, group.size)
        self.total_steps = params.total_steps(self.loader.steps_per_epoch)
        self.weights = recipe.net.trainable_params()
        optimizer = optimizers.build(self.weights, params)
        self.update = Update(recipe.objective, optimizer, params, group)
        self.validation = Validation(recipe, params, group)
        settings = Settings(
            recipe=name,
            optimizer=params.optimizer,
            seed=params.seed,
            world_size=group.size,
            global_batch=self.loader.global_batch,
            total_steps=self.total_steps,
            loss_scale=params.loss_scale,
        )
        self.state = State(recipe.net, {"main": optimizer}, settings, group)
        self.skipped = 0  # steps in a row that were not finite; the same on every rank

    def run(self) -> None:
        self.introduce()
        step = first = self.resume()
        session.total_steps(max(self.total_steps, step))
        self.recipe.net.set_train(True)
        if step >= self.total_steps:
            self.validate(step)

        stopping = False
        while step < self.total_steps and not stopping:
            step += 1
            self.train(step)
            if step == first + 1:
                session.phase("training")  # not earlier: the first step compiles
            stopping = job.should_stop()
            last = step == self.total_steps
            # A stop has a deadline, so it does not wait for a validation on the way.
            if last or (is_due(step, self.params.validate_every) and not stopping):
                self.validate(step)
            if last or stopping or is_due(step, self.params.checkpoint_every):
                self.save(step)

        session.weights_digest(digest_of(self.weights), step)

    def introduce(self) -> None:
        count = sum(weight.size for weight in self.weights)
        summary = (
            f"{self.name}: {count:,} trainable parameters; {self.total_steps} steps at a global batch of "
            f"{self.loader.global_batch}, {self.loader.steps_per_epoch} to an epoch"
        )
        print(summary, flush=True)
        self.note(summary)
        self.note(
            f"data: {self.recipe.data_credit}; {len(self.recipe.training_data):,} samples for training, "
            f"{len(self.recipe.validation_data):,} held out"
        )
        if self.params.steps is not None and self.params.epochs is not None:
            self.note("params.steps overrides params.epochs; set params.steps=null to count in epochs")

    def resume(self) -> int:
        """The number of steps that are already done."""
        folder = job.latest_checkpoint()
        if folder is None:
            return 0
        step, changes = self.state.load(folder)
        left = "" if step < self.total_steps else "; no step is left, raise params.steps to go on"
        for remark in (f"resuming after step {step}{left}", *changes):
            self.note(remark)
        return step

    def train(self, step: int) -> None:
        lr = learning_rate(self.params, step, self.total_steps)
        statistics = self.state.statistics.read()
        loss, finite = self.update(self.loader.batch(step), lr)
        job.report(step, loss=loss, lr=lr)
        if finite:
            self.skipped = 0
            return
        self.state.statistics.write(statistics)  # the forward pass has already mixed the bad values in
        self.skipped += 1
        if self.skipped == MAX_SKIPPED_STEPS or step == self.total_steps:
            raise diverged(
                f"the loss or its gradient has not been finite since step {step - self.skipped + 1}"
            )
        self.note(f"step {step} was skipped: the loss or its gradient is not finite")

    def validate(self, step: int) -> None:
        session.phase("validating")
        job.report(step, **self.validation())
        session.phase("training")

    def save(self, step: int) -> None:
        if self.skipped:
            self.note(f"no checkpoint at step {step}: these weights may have diverged")
            return
        statistics = self.state.gather_statistics()
        if not self.state.is_finite(statistics):
            raise diverged(f"the net or its optimizer holds values that are not finite after step {step}")
        if session.keeps_checkpoints():
            with job.checkpoint(step) as folder:
                self.state.save(folder, step, statistics)

    def note(self, text: str) -> None:
        if self.group.rank == 0:
            session.note(text)


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def diverged(cause: str) -> FloatingPointError:
    return FloatingPointError(f"{cause}: lower params.lr or params.loss_scale, or raise params.warmup_steps")
