"""The data that needs no download, and what all the data sets share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ranklaunch_worker.recipes.resnet50.params import TEN_CLASSES
from ranklaunch_worker.recipes.uci_digits import SIDE, Split
from ranklaunch_worker.train.data import Array, Stream, generator

# Of the digits' pixels, on the scale from 0 to 1.
MEAN, DEVIATION = 0.305, 0.376

_IMAGENET_SAMPLES = 1_281_167
_NOISE_IMAGES = 4 * TEN_CLASSES


@dataclass(frozen=True)
class EnlargedDigits:
    """(label, image): a digit enlarged to `size` and repeated over three channels."""

    split: Split
    size: int
    augment: bool

    def __len__(self) -> int:
        return len(self.split.labels)

    def sample(self, index: int, rng: np.random.Generator | None) -> list[Array]:
        nearest = np.arange(self.size) * SIDE // self.size
        image = self.split.images[index][np.ix_(nearest, nearest)]
        if rng is not None and self.augment:
            image = shifted(image, self.size // 16, rng)  # but no flip: a mirrored digit is not that digit
        return [self.split.labels[index], np.stack([(image - MEAN) / DEVIATION] * 3)]


class Synthetic:
    """(label, noise), as many as ImageNet has. A few images repeat, so that a benchmark times no reading."""

    def __init__(self, side: int, seed: int) -> None:
        shape = (_NOISE_IMAGES, 3, side, side)
        self.images = generator(seed, Stream.SAMPLE).standard_normal(shape, dtype=np.float32)
        self.labels = np.arange(_NOISE_IMAGES, dtype=np.int32) % TEN_CLASSES

    def __len__(self) -> int:
        return _IMAGENET_SAMPLES

    def sample(self, index: int, rng: np.random.Generator | None) -> list[Array]:
        return [self.labels[index % _NOISE_IMAGES], self.images[index % _NOISE_IMAGES]]


def shifted(planes: Array, margin: int, rng: np.random.Generator) -> Array:
    """Moved by up to `margin` along the last two axes, with zeros coming in."""
    top, left = rng.integers(0, 2 * margin + 1, size=2)
    height, width = planes.shape[-2:]
    padded = np.pad(planes, [(0, 0)] * (planes.ndim - 2) + [(margin, margin)] * 2)
    return padded[..., top : top + height, left : left + width]


def normalised(image: Image.Image, mean: Sequence[float], deviation: Sequence[float]) -> Array:
    """As float32 planes. `mean` and `deviation` are on the scale from 0 to 1."""
    planes = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
    planes -= 255 * np.array(mean, np.float32)[:, None, None]
    planes /= 255 * np.array(deviation, np.float32)[:, None, None]
    return planes
