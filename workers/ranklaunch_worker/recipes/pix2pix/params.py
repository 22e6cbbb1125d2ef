from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from ranklaunch_worker.train import options
from ranklaunch_worker.train.params import Problem, TrainParams

# The outer four levels widen and the innermost has no skip. Any levels between them take the dropout.
LEAST_DEPTH = 5


@dataclass(frozen=True)
class Pix2PixParams(TrainParams):
    default_epochs: ClassVar[float] = 200

    batch_size: int = 1
    validation_batch_size: int | None = 1
    reader_threads: int = 4
    optimizer: str = "adam"
    momentum: float = 0.5
    weight_decay: float = 0.0
    lr: float = 2e-4
    schedule: str = "hold_linear"

    data: str | None = options.path()
    input_half: str = options.choice("right", ("right", "left"))
    validation_split: str = options.choice("val", ("val", "test"))
    image_size: int = options.integer(256, least=2**LEAST_DEPTH)
    load_size: int | None = options.integer(None, least=1)

    width: int = options.integer(64, least=1)
    depth: int = options.integer(8, least=LEAST_DEPTH)
    norm: str = options.choice("batch", ("batch", "instance"))
    validation_statistics: str = options.choice("sample", ("sample", "running"))
    dropout: float = options.fraction(0.0)
    pad_mode: str = options.choice("zeros", ("zeros", "reflect", "symmetric"))
    init: str = options.choice("normal", ("normal", "xavier", "constant"))
    init_gain: float | None = options.positive(None)
    l1_weight: float = options.non_negative(100.0)

    @property
    def side_before_crop(self) -> int:
        return self.load_size or self.image_size * 286 // 256

    @property
    def validates_one_by_one(self) -> bool:
        """BatchNorm in training mode, on a batch of one, uses that sample's own statistics."""
        return self.norm == "batch" and self.validation_statistics == "sample"

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        halvings = (self.image_size & -self.image_size).bit_length() - 1
        if halvings < LEAST_DEPTH:
            yield "image_size", f"must be a multiple of {2**LEAST_DEPTH}, and of 2 to the power of depth"
        elif halvings < self.depth:
            problem = f"{self.image_size} cannot be halved {self.depth} times"
            yield "image_size", f"{problem}; change it, or set depth to {halvings}"
        if self.side_before_crop < self.image_size:
            yield "load_size", f"must be at least image_size ({self.image_size}), which is cropped from it"
        if self.dropout and self.depth == LEAST_DEPTH:
            yield "dropout", f"has no effect at depth {LEAST_DEPTH}; raise depth, or remove this"
        if self.init_gain and self.init == "constant":
            yield "init_gain", "has no effect with init: constant; remove it"
        if self.norm == "instance" and self.validation_statistics == "running":
            yield "validation_statistics", "cannot be running with norm: instance, which keeps none"
        if self.validates_one_by_one and self.validation_batch_size != 1:
            remedy = "for more, set validation_statistics: running or norm: instance"
            yield "validation_batch_size", f"must be 1, or a score would depend on its batch; {remedy}"
        for name in ("input_half", "validation_split"):
            if not self.data and getattr(self, name) != getattr(Pix2PixParams, name):
                yield name, "has no effect without data; set that too, or remove this"
