from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from ranklaunch_worker.train import options
from ranklaunch_worker.train.params import Problem, TrainParams


@dataclass(frozen=True)
class DigitsParams(TrainParams):
    default_epochs: ClassVar[float] = 15

    lr: float = 0.1
    width: int = options.integer(64, least=1)
    batch_norm: bool = options.flag(False)
    dropout: float = options.fraction(0.0)

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        if self.batch_norm and self.batch_size == 1:
            yield "batch_size", "must be at least 2 with batch_norm: one sample has no variance"
