"""The maps that the net should give for a picture."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ranklaunch_worker.recipes.centerface.faces import LANDMARKS, STRIDE, Faces
from ranklaunch_worker.train.data import Array

SIZE_UNIT = 4  # a size of 0 stands for this many cells
# (largest area in cells, weight): small faces count more, but those that are barely visible count less.
_WEIGHTS = ((4, 0.1), (10, 15.0), (20, 10.0), (40, 5.0), (math.inf, 1.0))


class Targets(NamedTuple):
    """Each is (channels, rows, columns). All but `heat` are zero away from the faces' centres."""

    heat: Array
    size: Array
    offset: Array
    weight: Array
    landmarks: Array
    landmark_mask: Array


def targets_of(faces: Faces, side: int) -> Targets:
    """`faces` lie within a picture of `side` pixels. Of two with one centre cell, the later counts."""
    shapes = ((channels, side // STRIDE, side // STRIDE) for channels in (1, 2, 2, 1, *[2 * LANDMARKS] * 2))
    maps = Targets(*(np.zeros(shape, np.float32) for shape in shapes))
    faces = faces.moved(1 / STRIDE)
    for box, size, points in zip(faces.boxes, faces.sizes, faces.landmarks):
        centre = (box[:2] + box[2:]) / 2
        x, y = cell = centre.astype(int)
        _add_peak(maps.heat[0], x, y, _radius(*np.ceil(size)))
        maps.size[:, y, x] = np.log(size / SIZE_UNIT)
        maps.offset[:, y, x] = centre - cell
        maps.weight[:, y, x] = next(weight for largest, weight in _WEIGHTS if size.prod() <= largest)
        relative = ((points - cell) / size).ravel()
        maps.landmarks[:, y, x] = np.nan_to_num(relative)
        maps.landmark_mask[:, y, x] = ~np.isnan(relative)
    return maps


def _radius(width: float, height: float) -> int:
    """CornerNet's rule for an overlap of 0.7, in the form that the published nets were trained with."""
    return int(math.sqrt(0.49 * (width + height) ** 2 + 0.84 * width * height) - 0.7 * (width + height))


def _add_peak(heat: Array, x: int, y: int, radius: int) -> None:
    top, left = max(0, y - radius), max(0, x - radius)
    patch = heat[top : y + radius + 1, left : x + radius + 1]
    rows, columns = np.indices(patch.shape)
    squares, sigma = (rows + top - y) ** 2 + (columns + left - x) ** 2, (2 * radius + 1) / 6
    np.maximum(patch, np.exp(-squares / (2 * sigma**2)), out=patch)
