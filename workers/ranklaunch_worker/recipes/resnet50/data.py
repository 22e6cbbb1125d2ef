from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ranklaunch_worker.recipes.uci_digits import SIDE, Split
from ranklaunch_worker.train.data import Array

# Of the digits' pixels, on the scale from 0 to 1.
MEAN, DEVIATION = 0.305, 0.376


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
            # A shift, but no flip: a mirrored digit is not that digit.
            margin = self.size // 16
            top, left = rng.integers(0, 2 * margin + 1, size=2)
            image = np.pad(image, margin)[top : top + self.size, left : left + self.size]
        return [self.split.labels[index], np.stack([(image - MEAN) / DEVIATION] * 3)]
