"""Learning-rate schedules. They are functions of the step, so a checkpoint need not hold them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Callable

if TYPE_CHECKING:
    from ranklaunch_worker.train.params import TrainParams

# Each maps the share of the steps after warm-up that is done to the share of (lr - lr_end) that is left.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "poly": lambda done: (1 - done) ** 2,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def learning_rate(params: TrainParams, step: int, total_steps: int) -> float:
    """The rate of `step`, counting from 1."""
    warmup = params.warmup_steps
    if step <= warmup:
        return params.lr * step / warmup
    done = (step - 1 - warmup) / (total_steps - warmup)
    return params.lr_end + (params.lr - params.lr_end) * SCHEDULES[params.schedule](done)
