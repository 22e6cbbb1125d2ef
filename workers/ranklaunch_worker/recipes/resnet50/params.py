from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ranklaunch_worker.train import options
from ranklaunch_worker.train.params import Problem, TrainParams


@dataclass(frozen=True)
class ResNet50Params(TrainParams):
    classes: int = options.integer(10, least=2)
    image_size: int = options.integer(32, least=32)
    augment: bool = options.flag(True)
    label_smoothing: float = options.fraction(0.0)
    zero_init_residual: bool = options.flag(True)

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        if self.classes < 10:
            yield "classes", "must be at least 10: the digits have ten classes"
        if self.batch_size == 1 and self.image_size == 32:
            yield "batch_size", "must be at least 2 at image_size 32: the last BatchNorm would see one value"
