"""Pairs of pictures, from a folder or from photos, and their augmentation."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, NamedTuple

import numpy as np
from PIL import Image

from ranklaunch_worker.recipes import files
from ranklaunch_worker.recipes.pix2pix.net import mask_shapes
from ranklaunch_worker.recipes.pix2pix.params import Pix2PixParams
from ranklaunch_worker.train.data import Array

LAYOUT = "a folder with train/ and val/ (or test/), whose .jpg or .png files are two pictures side by side"
CREDIT = "scikit-image's photos by NASA, SpaceX, R. Michetti and S. van der Walt, grey to colour"
_SUFFIXES = (".jpg", ".jpeg", ".png")
_PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")
_TILE = 64


class Pair(NamedTuple):
    name: str
    read: Callable[[], tuple[Image.Image, Image.Image]]  # the input, then the target


@dataclass(frozen=True)
class Pairs:
    """(input, target), from -1 to 1; in training with dropout, the sample's masks follow."""

    pairs: Sequence[Pair]
    params: Pix2PixParams

    def __len__(self) -> int:
        return len(self.pairs)

    def name(self, index: int) -> str:
        return self.pairs[index].name

    def sample(self, index: int, rng: np.random.Generator | None) -> list[Array]:
        params, pictures = self.params, self.pairs[index].read()
        size, dropout = params.image_size, params.dropout
        if rng is None:
            return list(_resized(pictures, size))
        top, left = rng.integers(params.side_before_crop - size + 1, size=2)
        both = _resized(pictures, params.side_before_crop)[..., top : top + size, left : left + size]
        if rng.random() < 0.5:
            both = both[..., ::-1]
        masks = [(rng.random(shape) >= dropout) / np.float32(1 - dropout) for shape in mask_shapes(params)]
        return [*both, *masks]


def load(params: Pix2PixParams, split: str) -> Pairs:
    if params.data is None:
        return Pairs(_photo_tiles(held_out=split != "train"), params)
    return Pairs(_pairs_in(Path(params.data) / split, params.input_half), params)


def _pairs_in(folder: Path, input_half: str) -> list[Pair]:
    files.existing(folder.parent, LAYOUT)
    found = set(files.existing(folder, LAYOUT).glob("[!.]*"))
    paths = [path for path in found if path.suffix.lower() in _SUFFIXES and path.is_file()]
    if not paths:
        raise files.wrong_layout(f"{folder.absolute()} holds no pictures", LAYOUT)
    files.note_left_out(folder, "names that are no JPEG or PNG file", found.difference(paths))
    paths.sort(key=lambda path: (len(path.stem), path.name))  # 2.jpg before 10.jpg
    pairs = [Pair(path.stem, functools.partial(_halves, path, input_half)) for path in paths]
    pairs[0].read()  # a set of single pictures is refused before anything is compiled
    return pairs


def _halves(path: Path, input_half: str) -> tuple[Image.Image, Image.Image]:
    image = files.read_image(path)
    width, height = image.size
    if width <= height:
        raise files.wrong_layout(f"{path} is {width}x{height}, too narrow to be a pair", LAYOUT)
    left, right = (image.crop((x, 0, x + width // 2, height)) for x in (0, width - width // 2))
    return (left, right) if input_half == "left" else (right, left)


def _photo_tiles(held_out: bool) -> list[Pair]:
    """Tiles that do not overlap. Those on every fifth diagonal are held out."""
    pairs = []
    for file in _PHOTOS:
        photo = files.read_image(files.shipped_with("skimage", f"data/{file}", "scikit-image"))
        for row, column in itertools.product(range(photo.height // _TILE), range(photo.width // _TILE)):
            if ((row + column) % 5 == 0) == held_out:
                tile = photo.crop((column * _TILE, row * _TILE, (column + 1) * _TILE, (row + 1) * _TILE))
                name = f"{Path(file).stem}_{row}_{column}"
                pairs.append(Pair(name, functools.partial(_grey_and_colour, tile)))
    return pairs


def _grey_and_colour(tile: Image.Image) -> tuple[Image.Image, Image.Image]:
    return tile.convert("L").convert("RGB"), tile


def _resized(pictures: Sequence[Image.Image], side: int) -> Array:
    pixels = np.stack([np.asarray(each.resize((side, side), Image.Resampling.BICUBIC)) for each in pictures])
    scaled: Array = pixels.transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1
    return scaled
