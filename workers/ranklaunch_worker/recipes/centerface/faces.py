"""Faces in a picture. Coordinates are (x, y), and pixel i covers i to i + 1."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ranklaunch_worker.train.data import Array

LANDMARKS = 5  # the eyes, the nose, the corners of the mouth
STRIDE = 4  # input pixels to a cell of the net's output
_MIRRORED = [1, 0, 2, 4, 3]


@dataclass(frozen=True)
class Faces:
    boxes: Array  # (faces, 4): left, top, right, bottom
    landmarks: Array  # (faces, 5, 2); NaN where there is no label

    @classmethod
    def without_landmarks(cls, boxes: Array) -> Faces:
        return cls(boxes, np.full((len(boxes), LANDMARKS, 2), np.nan))

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, which: Array) -> Faces:
        return Faces(self.boxes[which], self.landmarks[which])

    @property
    def sizes(self) -> Array:
        sizes: Array = self.boxes[:, 2:] - self.boxes[:, :2]
        return sizes

    def moved(self, scale: float, x: float = 0.0, y: float = 0.0) -> Faces:
        """Scaled first, then shifted."""
        return Faces(self.boxes * scale + (x, y, x, y), self.landmarks * scale + (x, y))

    def mirrored(self, width: int) -> Faces:
        boxes = self.boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (width, 0, width, 0)
        return Faces(boxes, self.landmarks[:, _MIRRORED] * (-1, 1) + (width, 0))

    def within(self, side: int) -> Faces:
        """What a square picture shows of them."""
        is_shown = ((self.landmarks >= 0) & (self.landmarks < side)).all(axis=2, keepdims=True)
        cut = Faces(self.boxes.clip(0, side), np.where(is_shown, self.landmarks, np.nan))
        # Rounding can leave a sliver of a box that only touches the edge.
        return cut[(cut.sizes > 1e-6).all(axis=1)]


def corners(boxes: Array) -> Array:
    """From (left, top, width, height)."""
    return np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1)


def overlaps(some: Array, others: Array) -> Array:
    """The IoU of every pair of boxes. As in the benchmark, a box includes its last row and column."""
    ours, theirs = some[:, None], others[None]
    sides = np.minimum(ours[..., 2:], theirs[..., 2:]) - np.maximum(ours[..., :2], theirs[..., :2]) + 1
    shared = sides.clip(0).prod(axis=2)
    both = sum((boxes[..., 2:] - boxes[..., :2] + 1).prod(axis=2) for boxes in (ours, theirs))
    ious: Array = shared / (both - shared)
    return ious
