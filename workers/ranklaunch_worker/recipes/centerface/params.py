from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from ranklaunch_worker.train import options
from ranklaunch_worker.train.params import Problem, TrainParams

_DEEPEST_STRIDE = 32


@dataclass(frozen=True)
class CenterFaceParams(TrainParams):
    default_epochs: ClassVar[float] = 140

    batch_size: int = 8
    reader_threads: int = 4
    optimizer: str = "adam"
    lr: float = 4e-3
    weight_decay: float = 0.0

    data: str | None = options.path()
    width: float = options.positive(1.0)
    image_size: int = options.integer(512, least=2 * _DEEPEST_STRIDE)
    validation_size: int = options.integer(832, least=2 * _DEEPEST_STRIDE)
    heat_prior: float = options.fraction(0.5)
    max_faces: int = options.integer(64, least=1)
    detections: int = options.integer(200, least=1)
    iou: float = options.fraction(0.5)

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        for name in ("image_size", "validation_size"):
            if getattr(self, name) % _DEEPEST_STRIDE:
                yield name, f"must be a multiple of {_DEEPEST_STRIDE}, not {getattr(self, name)}"
        if self.iou == 0:
            yield "iou", "must be above 0, or any box would match a face; the benchmark uses 0.5"
        if self.heat_prior == 0:
            yield "heat_prior", "must be above 0: it is the confidence that every cell starts with"
