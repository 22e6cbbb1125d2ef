from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from ranklaunch_worker.train import options
from ranklaunch_worker.train.params import Problem, TrainParams

STRIDE = 32  # the encoder halves a picture five times
STAGES = 4


@dataclass(frozen=True)
class MidasParams(TrainParams):
    default_epochs: ClassVar[float] = 400

    batch_size: int = 8
    reader_threads: int = 4
    optimizer: str = "adam"
    weight_decay: float = 0.0
    lr: float = 1e-4
    schedule: str = "constant"

    data: str | None = options.path()
    kitti: str | None = options.path()
    sintel: str | None = options.path()
    tum: str | None = options.path()
    image_size: int = options.integer(384, least=STRIDE)
    width: int = options.integer(64, least=2)
    blocks: tuple[int, ...] = options.listed(
        (3, 4, 23, 3), "a list of whole numbers from 1", lambda count: options.is_whole(count, 1)
    )

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        if self.image_size % STRIDE:
            yield "image_size", f"must be a multiple of {STRIDE}, not {self.image_size}"
        if self.width % 2:
            yield "width", f"must be even, not {self.width}"
        if len(self.blocks) != STAGES:
            yield "blocks", f"must have a number for each of the {STAGES} stages, as in [3, 4, 23, 3]"
        if self.batch_size == 1 and self.image_size == STRIDE and not self.evaluate:
            yield "batch_size", "must be at least 2 at image_size 32: the last BatchNorm would see one value"
