"""Pictures with faces, as the samples that the trainer batches."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image

from ranklaunch_worker.recipes.centerface.faces import Faces
from ranklaunch_worker.recipes.centerface.targets import targets_of
from ranklaunch_worker.train.data import Array, Sample

_MEAN = np.array([0.408, 0.447, 0.470], np.float32)
_DEVIATION = np.array([0.289, 0.274, 0.278], np.float32)


@dataclass(frozen=True)
class Square:
    """A part of a picture. It is black where it reaches beyond the edges."""

    left: int
    top: int
    side: int

    def cut(self, image: Image.Image, size: int) -> Image.Image:
        part = image.crop((self.left, self.top, self.left + self.side, self.top + self.side))
        return part.resize((size, size), Image.Resampling.BILINEAR)

    def into(self, faces: Faces, size: int) -> Faces:
        return faces.moved(1, -self.left, -self.top).moved(size / self.side)

    def out_of(self, faces: Faces, size: int) -> Faces:
        return faces.moved(self.side / size, self.left, self.top)


@dataclass(frozen=True)
class Truth:
    """Travels beside a validation picture. The boxes are in the pixels of `image`."""

    image: Image.Image
    boxes: Array
    levels: Array  # (easy, medium, hard) by boxes: which of them count

    @property
    def square(self) -> Square:
        """What the net sees: the whole picture, padded evenly."""
        side = max(self.image.size)
        return Square((self.image.width - side) // 2, (self.image.height - side) // 2, side)


def colours_of(image: Image.Image) -> Array:
    """(height, width, 3) from 0 to 1. Blue comes first, as the zoo's weights expect."""
    return np.asarray(image, np.float32)[..., ::-1] / np.float32(255)


def training_sample(colours: Array, faces: Faces, max_faces: int, rng: np.random.Generator) -> Sample:
    faces = faces.within(len(colours))
    if len(faces) > max_faces:
        faces = faces[rng.choice(len(faces), max_faces, replace=False)]
    return [_normalised(colours), *targets_of(faces, len(colours))]


def validation_sample(truth: Truth, size: int) -> Sample:
    return [_normalised(colours_of(truth.square.cut(truth.image, size))), truth]


def _normalised(colours: Array) -> Array:
    return np.ascontiguousarray(((colours - _MEAN) / _DEVIATION).transpose(2, 0, 1), np.float32)
