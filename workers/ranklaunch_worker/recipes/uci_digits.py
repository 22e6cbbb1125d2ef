"""The handwritten digits that scikit-learn ships: 1,797 grey images of 8x8."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ranklaunch_worker.recipes.files import shipped_with
from ranklaunch_worker.train.data import Array

CREDIT = "UCI handwritten digits (E. Alpaydin and C. Kaynak), as shipped with scikit-learn"
CLASSES = 10
SIDE = 8


@dataclass(frozen=True)
class Split:
    images: Array  # (N, 8, 8) float32, from 0 (paper) to 1 (ink)
    labels: Array  # (N,) int32


def load() -> tuple[Split, Split]:
    """For training, and held out: every fifth image, whatever the seed."""
    file = shipped_with("sklearn", "datasets/data/digits.csv.gz", "scikit-learn")
    table = np.loadtxt(file, delimiter=",", dtype=np.int32)
    images = (table[:, :-1] / 16).astype(np.float32).reshape(-1, SIDE, SIDE)
    labels = table[:, -1]
    held_out = np.arange(len(table)) % 5 == 0
    return Split(images[~held_out], labels[~held_out]), Split(images[held_out], labels[held_out])
