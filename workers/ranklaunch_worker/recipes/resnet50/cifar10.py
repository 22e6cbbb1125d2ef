"""CIFAR-10 in its binary version: a record is a label and three planes of 32x32 bytes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ranklaunch_worker.recipes.files import existing, wrong_layout
from ranklaunch_worker.recipes.resnet50.data import normalised, shifted
from ranklaunch_worker.recipes.resnet50.params import TEN_CLASSES
from ranklaunch_worker.train.data import Array

LAYOUT = "CIFAR-10's binary version, data_batch_1.bin to data_batch_5.bin and test_batch.bin"
TRAINING = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
HELD_OUT = ("test_batch.bin",)
MEAN, DEVIATION = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)

_ARCHIVES_FOLDER = "cifar-10-batches-bin"
_SIDE, _MARGIN = 32, 4
_RECORD = 1 + 3 * _SIDE * _SIDE


class Cifar10:
    """(label, image enlarged to `side`)."""

    def __init__(self, root: Path, files: Sequence[str], side: int, augment: bool) -> None:
        if (existing(root, LAYOUT) / _ARCHIVES_FOLDER).is_dir():
            root /= _ARCHIVES_FOLDER
        self.records = np.concatenate([_records(existing(root / name, LAYOUT)) for name in files])
        self.side, self.augment = side, augment

    def __len__(self) -> int:
        return len(self.records)

    def sample(self, index: int, rng: np.random.Generator | None) -> list[Array]:
        record = self.records[index]
        planes = record[1:].reshape(3, _SIDE, _SIDE)
        if rng is not None and self.augment:
            planes = shifted(planes, _MARGIN, rng)
            if rng.random() < 0.5:
                planes = planes[..., ::-1]
        image = Image.fromarray(planes.transpose(1, 2, 0))
        image = image.resize((self.side, self.side), Image.Resampling.BILINEAR)
        return [record[0].astype(np.int32), normalised(image, MEAN, DEVIATION)]


def _records(file: Path) -> Array:
    try:
        values = np.fromfile(file, np.uint8)
    except OSError as error:
        raise wrong_layout(f"{file} cannot be read ({error.strerror})", LAYOUT) from None
    if not values.size or values.size % _RECORD:
        problem = f"{file} has {values.size:,} bytes, not whole records of {_RECORD:,}: fetch it again"
        raise wrong_layout(problem, LAYOUT)
    records = values.reshape(-1, _RECORD)
    if (highest := records[:, 0].max()) >= TEN_CLASSES:
        raise wrong_layout(f"{file} has the label {highest}, and CIFAR-10's end at 9: fetch it again", LAYOUT)
    return records
