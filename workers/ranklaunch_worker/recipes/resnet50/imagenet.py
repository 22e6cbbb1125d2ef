"""Photos in a folder for each class, as ImageNet is laid out."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ranklaunch_worker.recipes.files import existing, note_left_out, read_image, wrong_layout
from ranklaunch_worker.recipes.imagenet_colours import DEVIATION, MEAN
from ranklaunch_worker.recipes.resnet50.data import normalised
from ranklaunch_worker.train.data import Array

LAYOUT = "train/CLASS/*.JPEG and val/CLASS/*.JPEG (for CIFAR-10's files, set params.dataset to cifar10)"

_SUFFIXES = (b".jpeg", b".jpg", b".png", b".bmp", b".webp")
_CENTRE_SHARE = 224 / 256
_LEAST_AREA, _WIDEST = 0.08, 4 / 3
_CROP_TRIES = 10

Box = tuple[float, float, float, float]  # left, top, right, bottom


def class_names(root: Path) -> list[str]:
    """In the order of their labels. A job that only evaluates may have no train/."""
    has_only_val = (existing(root, LAYOUT) / "val").exists() and not (root / "train").exists()
    split = root / ("val" if has_only_val else "train")
    names = _class_folders(split)
    if len(names) == 1:
        raise wrong_layout(f"{split} holds one class, {names[0]}, and needs two or more", LAYOUT)
    return names


class ImageFolder:
    """(label, image). The classes take turns, so that the first samples are a fair part of all."""

    def __init__(self, folder: Path, classes: Sequence[str], side: int, augment: bool) -> None:
        self.folder, self.classes, self.side, self.augment = folder, classes, side, augment
        present = set(_class_folders(folder))
        if unknown := sorted(present.difference(classes)):
            raise wrong_layout(f"{folder / unknown[0]} is a class that train/ does not have", LAYOUT)
        strays = [name for name in map(os.fsdecode, _visible(folder)) if name not in present]
        # Arrays of bytes: as Path objects, ImageNet's names would cost every rank hundreds of megabytes.
        self.files = []
        for name in classes:
            images, others = _images_and_others(folder / name) if name in present else (np.zeros(0), [])
            self.files.append(images)
            strays += [f"{name}/{os.fsdecode(other)}" for other in others]
        note_left_out(folder, "names that are no image in a class's folder", strays)
        counts = [len(names) for names in self.files]
        labels = np.repeat(np.arange(len(classes), dtype=np.int32), counts)
        places = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
        order = np.argsort(places, kind="stable")
        self.labels, self.places = labels[order], places[order]

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, index: int) -> Path:
        label = self.labels[index]
        return Path(self.folder, self.classes[label], os.fsdecode(self.files[label][self.places[index]]))

    def sample(self, index: int, rng: np.random.Generator | None) -> list[Array]:
        image = read_image(self.path(index))
        return [self.labels[index], as_input(image, self.side, rng if self.augment else None)]


def as_input(image: Image.Image, side: int, rng: np.random.Generator | None) -> Array:
    box = centre_box(*image.size) if rng is None else random_box(*image.size, rng)
    image = image.resize((side, side), Image.Resampling.BILINEAR, box)
    if rng is not None and rng.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return normalised(image, MEAN, DEVIATION)


def centre_box(width: int, height: int) -> Box:
    """What is left after scaling the short side to 256 and cutting out the middle 224."""
    side = min(width, height) * _CENTRE_SHARE
    return _centred(width, height, side, side)


def random_box(width: int, height: int, rng: np.random.Generator) -> Box:
    for _ in range(_CROP_TRIES):
        area = width * height * rng.uniform(_LEAST_AREA, 1)
        ratio = _WIDEST ** rng.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(rng.integers(width - across + 1)), int(rng.integers(height - down + 1))
            return left, top, left + across, top + down
    return _centred(width, height, min(width, height * _WIDEST), min(height, width * _WIDEST))


def _centred(width: int, height: int, across: float, down: float) -> Box:
    return (width - across) / 2, (height - down) / 2, (width + across) / 2, (height + down) / 2


def _class_folders(split: Path) -> list[str]:
    names = [os.fsdecode(name) for name in _visible(existing(split, LAYOUT))]
    if folders := sorted(name for name in names if (split / name).is_dir()):
        return folders
    raise wrong_layout(f"{split} holds no folders: unpack or sort its images into one for each class", LAYOUT)


def _images_and_others(folder: Path) -> tuple[Array, list[bytes]]:
    images: list[bytes] = []
    others: list[bytes] = []
    for name in _visible(folder):
        (images if name.lower().endswith(_SUFFIXES) else others).append(name)
    if images:
        return np.array(sorted(images)), others
    raise wrong_layout(f"{folder} holds no images: fill it or remove it", LAYOUT)


def _visible(folder: Path) -> list[bytes]:
    """Names alone, since asking about each file is slow on a network's disk."""
    try:
        return [name for name in os.listdir(os.fsencode(folder)) if not name.startswith(b".")]
    except OSError as error:
        raise wrong_layout(f"{folder} cannot be listed ({error.strerror})", LAYOUT) from None
