"""The demonstration's data: real faces, pasted onto photos among patches that are none."""

from __future__ import annotations

import numpy as np
from PIL import Image

from ranklaunch_worker.recipes.centerface.augmentation import recoloured
from ranklaunch_worker.recipes.centerface.faces import Faces, overlaps
from ranklaunch_worker.recipes.centerface.samples import (
    Square,
    Truth,
    colours_of,
    training_sample,
    validation_sample,
)
from ranklaunch_worker.recipes.files import read_image, shipped_with
from ranklaunch_worker.train.data import Array, Sample

CREDIT = (
    "generated scenes, with faces from Labeled Faces in the Wild (G. B. Huang et al.) on photos by "
    "R. Michetti, S. van der Walt and SpaceX, all shipped with scikit-image"
)
_PHOTOS = ("coffee.png", "chelsea.png", "rocket.jpg")  # not the astronaut, whose face would be unlabelled
_TRAINED, _HELD_OUT = slice(0, 80), slice(80, 100)
_LEAST_SIDES, _LARGEST_SIDE = (28, 20, 14), 40  # of an easy, a medium and a hard face, in pixels
_PIXELS_TO_A_PATCH = 32 * 32
_FACE_SHARE = 0.6


class _Scenes:
    def __init__(self, part: slice, size: int) -> None:
        self.size = size
        # The file holds 100 faces and then 100 other patches, as floats from 0 to 1.
        patches = np.load(shipped_with("skimage", "data/lfw_subset.npy", "scikit-image"))
        self.faces, self.others = (
            half[part] for half in np.split((patches * 255).round().astype(np.uint8), 2)
        )
        self.photos = [
            read_image(shipped_with("skimage", f"data/{name}", "scikit-image")) for name in _PHOTOS
        ]

    def scene(self, rng: np.random.Generator) -> tuple[Image.Image, Array]:
        """A picture and its faces' boxes. The first patch is a face, and none covers another."""
        image = self._background(rng)
        taken, boxes = np.empty((0, 4)), []
        for _ in range(self.size**2 // _PIXELS_TO_A_PATCH):
            side = int(rng.integers(_LEAST_SIDES[-1], _LARGEST_SIDE, endpoint=True))
            left, top = map(int, rng.integers(0, self.size - side, 2, endpoint=True))
            box = np.array([[left, top, left + side, top + side]], np.float64)
            if overlaps(box, taken).any():
                continue
            is_face = not len(taken) or rng.random() < _FACE_SHARE
            patch = rng.choice(self.faces if is_face else self.others)[:, :: rng.choice((1, -1))]
            image.paste(Image.fromarray(patch).resize((side, side), Image.Resampling.BILINEAR), (left, top))
            taken = np.concatenate([taken, box])
            if is_face:
                boxes.append(box)
        return image, np.concatenate(boxes)

    def _background(self, rng: np.random.Generator) -> Image.Image:
        photo = self.photos[rng.integers(len(self.photos))]
        side = int(min(photo.size) * rng.uniform(0.3, 1))
        left, top = (int(rng.integers(length - side, endpoint=True)) for length in photo.size)
        return Square(left, top, side).cut(photo, self.size)


class Training(_Scenes):
    """Every sample is a new scene, so the length only says what an epoch is."""

    def __init__(self, size: int, max_faces: int) -> None:
        super().__init__(_TRAINED, size)
        self.max_faces = max_faces

    def __len__(self) -> int:
        return 1024

    def sample(self, index: int, rng: np.random.Generator | None) -> Sample:
        assert rng is not None
        image, boxes = self.scene(rng)
        colours = recoloured(colours_of(image), rng)
        return training_sample(colours, Faces.without_landmarks(boxes), self.max_faces, rng)


class Validation(_Scenes):
    """The same scenes whatever the job's seed, made of patches that training never sees."""

    def __init__(self, size: int) -> None:
        super().__init__(_HELD_OUT, size)

    def __len__(self) -> int:
        return 64

    def sample(self, index: int, rng: np.random.Generator | None) -> Sample:
        image, boxes = self.scene(np.random.default_rng(index))
        levels = np.stack([boxes[:, 2] - boxes[:, 0] >= least for least in _LEAST_SIDES])
        return validation_sample(Truth(image, boxes, levels), self.size)
