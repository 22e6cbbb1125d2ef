"""Learning-rate schedules. They are functions of the step, so a checkpoint need not hold them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Callable

from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.options import in_steps

if TYPE_CHECKING:
    from ranklaunch_worker.train.params import TrainParams

# The parameters that only some schedules read.
SETTINGS = ("warmup", "lr_init", "lr_end", "power", "milestones", "gamma", "hold_epochs", "decay_epochs")


@dataclass(frozen=True)
class Course:
    """A schedule laid over one run. In this module `i` is the step, counting from 0."""

    params: TrainParams
    total: int
    per_epoch: int

    def __post_init__(self) -> None:
        if (epochs := self.params.decay_epochs) and epochs * self.per_epoch <= self.warmup:
            raise UsageError(f"params.decay_epochs ends within the warm-up of {self.warmup} steps: raise it")

    def rate(self, step: int) -> float:
        """The rate of `step`, counting from 1."""
        i, schedule = step - 1, SCHEDULES[self.params.schedule]
        if i >= self.warmup:
            return schedule.rate(self, i)
        start = self.params.lr_init or 0.0
        return start + (self.params.lr - start) * (i + schedule.warmup_lead) / self.warmup

    @property
    def warmup(self) -> int:
        return in_steps(self.params.warmup or 0, self.per_epoch)

    @property
    def epochs(self) -> int:
        return math.ceil(self.total / self.per_epoch)

    def done(self, i: int) -> float:
        """The share of the decay that lies behind."""
        end = self.params.decay_epochs * self.per_epoch if self.params.decay_epochs else self.total
        return (i - self.warmup) / (end - self.warmup) if i < end else 1.0

    def between(self, left: float, top: float | None = None) -> float:
        """The rate when this share of the way down to `lr_end` is left."""
        end = self.params.lr_end or 0.0
        return end + ((self.params.lr if top is None else top) - end) * left


def _half_cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


def _steps(course: Course, i: int) -> float:
    return course.params.lr * 0.1 ** sum(10 * i >= tenths * course.total for tenths in (3, 6, 8))


def _step(course: Course, i: int) -> float:
    if 10 * i >= 9 * course.total:
        return 5e-5
    return course.params.lr * 0.1 ** sum(10 * i >= tenths * course.total for tenths in (2, 5, 7))


def _linear_cosine(course: Course, i: int) -> float:
    left = (course.total - i) / (course.total - course.warmup)
    return course.params.lr * (left * _half_cosine(0.94 * i / (course.total - course.warmup)) + 1e-5)


def _thor(course: Course, i: int) -> float:
    params, epoch = course.params, (i + 1) / course.per_epoch
    left = max(0.0, 1 - epoch / (params.decay_epochs or course.epochs))
    return params.lr * math.pow(left, params.power or 1) * 0.5 ** ((epoch >= 39) + (epoch >= 40))


def _multistep(course: Course, i: int) -> float:
    passed = sum(epoch <= i // course.per_epoch for epoch in course.params.milestones or ())
    return course.params.lr * (course.params.gamma or 0.1) ** passed


def _epoch_cosine(course: Course, i: int) -> float:
    period = max(course.params.decay_epochs or 0, course.epochs)
    return course.between(_half_cosine(i // course.per_epoch / period))


def _epoch_cosine_v2(course: Course, i: int) -> float:
    last_of_first = (2 * course.total - 1) // 3
    if i <= last_of_first:
        return _epoch_cosine(course, i)
    since = i // course.per_epoch - last_of_first // course.per_epoch
    left = _half_cosine(min(1.0, since / max(1, course.epochs // 3)))
    return course.between(left, top=_epoch_cosine(course, last_of_first))


def _epoch_cosine_sample(course: Course, i: int) -> float:
    epoch = i // course.per_epoch
    skipped = min(max(epoch - 59, 0), 60)  # epochs 60 to 119 take every other point of the curve
    return course.between(_half_cosine((epoch + skipped) / (course.epochs + 60)))


def _hold_linear(course: Course, i: int, lead: int = 0) -> float:
    hold = course.epochs // 2 if course.params.hold_epochs is None else course.params.hold_epochs
    decay = course.params.decay_epochs or max(1, course.epochs - hold)
    fallen = min(max(0, i // course.per_epoch + lead - hold), max(0, decay - 1) + lead)
    return course.params.lr * (1 - fallen / (decay + lead))


@dataclass(frozen=True)
class Schedule:
    rate: Callable[[Course, int], float]  # after the warm-up
    uses: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    warmup_lead: int = 0  # with 1, the first step is already above lr_init and the last is at lr


_WARM = ("warmup", "lr_init")
_FALLING = (*_WARM, "lr_end", "decay_epochs")
_HOLDING = ("hold_epochs", "decay_epochs")

SCHEDULES = {
    "constant": Schedule(lambda c, i: c.params.lr, _WARM),
    "linear": Schedule(lambda c, i: c.between(1 - c.done(i)), _FALLING),
    "poly": Schedule(lambda c, i: c.between((1 - c.done(i)) ** (c.params.power or 2)), (*_FALLING, "power")),
    "cosine": Schedule(lambda c, i: c.between(_half_cosine(c.done(i))), _FALLING, warmup_lead=1),
    "linear_cosine": Schedule(_linear_cosine, _WARM, warmup_lead=1),
    "steps": Schedule(_steps, _WARM),
    "step": Schedule(_step),
    "thor": Schedule(_thor, ("power", "decay_epochs"), needs=("power",)),
    "multistep": Schedule(_multistep, (*_WARM, "milestones", "gamma"), ("milestones",), warmup_lead=1),
    "epoch_cosine": Schedule(_epoch_cosine, _FALLING, warmup_lead=1),
    "epoch_cosine_v2": Schedule(_epoch_cosine_v2, _FALLING, warmup_lead=1),
    "epoch_cosine_sample": Schedule(_epoch_cosine_sample, (*_WARM, "lr_end"), warmup_lead=1),
    "hold_linear": Schedule(_hold_linear, _HOLDING),
    "hold_linear_paddle": Schedule(lambda c, i: _hold_linear(c, i, lead=1), _HOLDING),
}
