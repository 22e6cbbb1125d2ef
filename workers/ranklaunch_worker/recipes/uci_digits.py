"""The handwritten digits that scikit-learn ships: 1,797 grey images of 8x8."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ranklaunch_worker.session import UsageError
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
    table = np.loadtxt(_data_file(), delimiter=",", dtype=np.int32)
    images = (table[:, :-1] / 16).astype(np.float32).reshape(-1, SIDE, SIDE)
    labels = table[:, -1]
    held_out = np.arange(len(table)) % 5 == 0
    return Split(images[~held_out], labels[~held_out]), Split(images[held_out], labels[held_out])


def _data_file() -> Path:
    # Importing scikit-learn would cost every rank a second and a second OpenMP runtime.
    package = importlib.util.find_spec("sklearn")
    if package is not None and package.origin is not None:
        path = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
        if path.is_file():
            return path
    raise UsageError(
        "the digits come with scikit-learn, which the ranks' Python lacks: "
        "run `pip install scikit-learn` in that environment"
    )
