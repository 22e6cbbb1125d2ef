"""The parameters that every recipe takes. A recipe's own class adds fields and may change defaults."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import ClassVar, TypeVar

from ranklaunch_worker.train import options
from ranklaunch_worker.train.schedules import SCHEDULES

Problem = tuple[str, str]  # the parameter's name, and what is wrong with it
P = TypeVar("P", bound="TrainParams")


@dataclass(frozen=True)
class TrainParams:
    default_epochs: ClassVar[float] = 1

    steps: int | None = options.integer(None, least=1)
    epochs: float | None = options.positive(None)
    seed: int = options.integer(0, least=0)
    batch_size: int = options.integer(32, least=1)

    optimizer: str = options.choice("momentum", ("momentum", "adam"))
    momentum: float = options.fraction(0.9)
    weight_decay: float = options.non_negative(1e-4)
    loss_scale: float = options.positive(1.0)

    lr: float = options.positive(0.01)
    lr_end: float = options.non_negative(0.0)
    schedule: str = options.choice("linear", SCHEDULES)
    warmup_steps: int = options.integer(0, least=0)

    checkpoint_every: int = options.integer(500, least=0)
    validate_every: int = options.integer(0, least=0)
    mode: str = options.choice("graph", ("graph", "pynative"))

    def total_steps(self, steps_per_epoch: int) -> int:
        """`steps` wins over `epochs`, so that it can shorten any job from the command line."""
        if self.steps is not None:
            return self.steps
        return max(1, round((self.epochs or self.default_epochs) * steps_per_epoch))

    def conflicts(self) -> Iterator[Problem]:
        """Values that are fine one by one but not together."""
        if self.lr_end > self.lr:
            yield "lr_end", f"must not be above lr ({self.lr:g})"
        if self.lr_end and self.schedule == "constant":
            yield "lr_end", "has no effect with the constant schedule; remove it or choose another schedule"
        if self.optimizer == "adam" and self.momentum == 0:
            yield "momentum", "must be above 0 with adam, where it is beta1"

    @classmethod
    def check(cls, values: Mapping[str, object]) -> list[Problem]:
        known = {field.name: field for field in fields(cls)}
        problems = []
        for name, value in values.items():
            if name not in known:
                hint = (
                    options.suggestion(str(name), known) or f"; the recipe takes {', '.join(sorted(known))}"
                )
                problems.append((str(name), f"unknown parameter{hint}"))
            elif message := options.complaint(known[name], value):
                problems.append((name, message))
        return problems or list(cls.parse(values).conflicts())

    @classmethod
    def parse(cls: type[P], values: Mapping[str, object]) -> P:
        """Build from values that `check` has passed."""
        known = {field.name: field for field in fields(cls)}
        return cls(**{name: options.converted(known[name], value) for name, value in values.items()})
