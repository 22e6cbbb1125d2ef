from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ranklaunch_worker.train import options
from ranklaunch_worker.train.params import Problem, TrainParams

_ON_DISK = ("imagenet", "cifar10")
TEN_CLASSES = 10  # of every data set but imagenet, whose folders decide


@dataclass(frozen=True)
class ResNet50Params(TrainParams):
    reader_threads: int = 4

    data: str | None = options.path()
    dataset: str | None = options.choice(None, (*_ON_DISK, "digits", "synthetic"))
    image_size: int | None = options.integer(None, least=32)
    validation_image_size: int | None = options.integer(None, least=32)
    augment: bool = options.flag(True)
    label_smoothing: float = options.fraction(0.0)

    classes: int | None = options.integer(None, least=2)
    width: int = options.integer(64, least=1)
    convention: str = options.choice("zoo", ("zoo", "torch"))
    conv_init: str = options.choice("he_normal", ("he_normal", "xavier_uniform", "truncated_normal"))
    dense_init: str = options.choice("normal", ("normal", "truncated_normal", "he_uniform"))
    zero_init_residual: bool = options.flag(True)

    @property
    def source(self) -> str:
        return self.dataset or ("imagenet" if self.data else "digits")

    @property
    def training_side(self) -> int:
        return self.image_size or (32 if self.source == "digits" else 224)

    @property
    def validation_side(self) -> int:
        return self.validation_image_size or self.training_side

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        if self.source in _ON_DISK and not self.data:
            yield "data", f"is missing, and dataset: {self.source} needs it: name the data set's folder"
        if self.source not in _ON_DISK and self.data:
            yield "data", f"has no effect with dataset: {self.source}; remove one of the two"
        if self.source == "synthetic" and self.validation_image_size:
            yield "validation_image_size", "has no effect: synthetic data has nothing held out; remove it"
        if self.source != "imagenet" and self.classes and self.classes < TEN_CLASSES:
            yield "classes", f"must be at least {TEN_CLASSES}: the {self.source} data set has that many"
        if self.batch_size == 1 and self.training_side == 32 and not self.evaluate:
            yield "batch_size", "must be at least 2 at image_size 32: the last BatchNorm would see one value"
