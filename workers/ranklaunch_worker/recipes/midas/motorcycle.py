"""The demonstration: one photo with measured disparity. Its right edge is held out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image

from ranklaunch_worker.recipes.files import read_image, shipped_with
from ranklaunch_worker.recipes.midas.samples import Scene, for_training, for_validation
from ranklaunch_worker.train.data import Array, Sample

CREDIT = "the Middlebury 2014 motorcycle (D. Scharstein et al.), as scikit-image ships it"
_HELD_OUT_COLUMNS = 224
_HELD_OUT_TILES = 4
_CROPS_PER_EPOCH = 1024
_CROP_SIDES = (160, 320)
# The calibration that scikit-image gives for its reduced copy.
_FOCAL_PIXELS, _BASELINE_METRES, _OFFSET_PIXELS = 994.978, 0.193001, 31.086
_CAP_METRES = 10


@dataclass(frozen=True)
class Part:
    """Some columns of the photo. The disparity is infinite where it is unknown."""

    pixels: Array
    disparity: Array
    side: int


class Crops(Part):
    """Random squares, mirrored and tinted at random."""

    def __len__(self) -> int:
        return _CROPS_PER_EPOCH

    def sample(self, index: int, rng: np.random.Generator | None) -> Sample:
        assert rng is not None
        length = rng.integers(*_CROP_SIDES, endpoint=True)
        top, left = (rng.integers(room - length, endpoint=True) for room in self.disparity.shape)
        window = np.s_[top : top + length, left : left + length]
        direction = rng.choice((1, -1))
        tint = (rng.uniform(0.7, 1.3) * rng.uniform(0.9, 1.1, 3)).astype(np.float32)
        pixels = (self.pixels[window][:, ::direction] * tint).clip(0, 255).astype(np.uint8)
        return for_training(Image.fromarray(pixels), self.disparity[window][:, ::direction], self.side)


class Tiles(Part):
    """Squares as wide as the part, spaced evenly from its top to its bottom."""

    def __len__(self) -> int:
        return _HELD_OUT_TILES

    def sample(self, index: int, rng: np.random.Generator | None) -> Sample:
        height, width = self.disparity.shape
        top = index * (height - width) // (_HELD_OUT_TILES - 1)
        rows = slice(top, top + width)
        depth = _FOCAL_PIXELS * _BASELINE_METRES / (self.disparity[rows] + _OFFSET_PIXELS)  # 0 if unknown
        return for_validation(Scene(Image.fromarray(self.pixels[rows]), depth, _CAP_METRES), self.side)


def load(side: int) -> tuple[Crops, Tiles]:
    pixels = np.asarray(read_image(shipped_with("skimage", "data/motorcycle_left.png", "scikit-image")))
    with np.load(shipped_with("skimage", "data/motorcycle_disp.npz", "scikit-image")) as archive:
        disparity = archive["arr_0"]
    left, right = np.s_[:, :-_HELD_OUT_COLUMNS], np.s_[:, -_HELD_OUT_COLUMNS:]
    return Crops(pixels[left], disparity[left], side), Tiles(pixels[right], disparity[right], side)
