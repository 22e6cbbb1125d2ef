from __future__ import annotations

import math

import numpy as np
from PIL import Image

from ranklaunch_worker.recipes.centerface.faces import Faces
from ranklaunch_worker.recipes.centerface.samples import Square, colours_of
from ranklaunch_worker.train.data import Array

_ANCHORS = np.arange(16, 97, 8)
_CROPS = np.linspace(0.6, 0.95, 8)  # of the long side
_MARGINS = (0.1, 0.2, 0.25)  # of the crop's side, kept between its centre and the picture's edges
_LANDMARK_AREA = 8  # in pixels at the anchor's scale; the landmarks of a face no larger are not learnt
_JITTER, _LIGHTING = 0.4, 0.1
_GREY = np.array([0.114, 0.587, 0.299], np.float32)
# The principal axes of colour (columns) and the spread along each, as in CenterNet.
_AXES = np.array([[-0.5875, -0.6956, 0.4134], [-0.5833, 0.0099, -0.8122], [-0.5609, 0.7183, 0.4116]])
_SPREADS = np.array([0.2142, 0.0182, 0.0034])


def augment(image: Image.Image, faces: Faces, size: int, rng: np.random.Generator) -> tuple[Array, Faces]:
    """The colours of a random square of `size` pixels, and where the faces are then."""
    scale = anchor_scale(faces, rng)
    is_tiny = faces.sizes.prod(axis=1) * scale**2 <= _LANDMARK_AREA
    faces = Faces(faces.boxes, np.where(is_tiny[:, None, None], np.nan, faces.landmarks))
    square = _random_square(image, rng)
    # The crop is a share of the picture, so rescaling the picture first only decides how much detail is
    # left. Rescaling the crop, and never above `size`, does the same without pictures of 12,000 pixels.
    detail = min(size, math.ceil(square.side * scale))
    image = square.cut(image, detail).resize((size, size), Image.Resampling.BILINEAR)
    faces = square.into(faces, size)
    if rng.random() < 0.5:
        image, faces = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), faces.mirrored(size)
    return recoloured(colours_of(image), rng), faces


def anchor_scale(faces: Faces, rng: np.random.Generator) -> float:
    """Brings a random face near to a random anchor, no larger than the anchor that is nearest to it."""
    side = math.sqrt(rng.choice(faces.sizes).prod())
    anchor = rng.choice(_ANCHORS[: np.abs(_ANCHORS - side).argmin() + 1])
    return float(anchor / side * 2 ** rng.uniform(-1, 1))


def recoloured(colours: Array, rng: np.random.Generator) -> Array:
    grey = (colours * _GREY).sum(axis=2, keepdims=True)
    neutrals = (np.float32(0), grey.mean(), grey)  # of brightness, contrast and saturation
    for which in rng.permutation(len(neutrals)):
        factor = np.float32(1 + rng.uniform(-_JITTER, _JITTER))
        colours = factor * colours + (1 - factor) * neutrals[which]
    lighting: Array = _AXES @ (_SPREADS * rng.normal(0, _LIGHTING, 3))
    return colours + lighting.astype(np.float32)


def _random_square(image: Image.Image, rng: np.random.Generator) -> Square:
    side = math.ceil(max(image.size) * rng.choice(_CROPS))
    margins = np.minimum(side * rng.choice(_MARGINS), np.array(image.size) / 2)
    left, top = rng.uniform(margins, image.size - margins) - side / 2
    return Square(round(left), round(top), side)
