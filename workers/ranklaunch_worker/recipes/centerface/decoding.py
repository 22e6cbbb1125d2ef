"""From the net's maps for one picture to faces."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import ndimage, special

from ranklaunch_worker.recipes.centerface.faces import LANDMARKS, STRIDE, Faces, overlaps
from ranklaunch_worker.recipes.centerface.targets import SIZE_UNIT
from ranklaunch_worker.train.data import Array

_SIGMA, _LEAST_SCORE = 0.5, 0.001
_LARGEST_SIZE = 20  # far beyond any picture; an untrained net's would overflow


def peaks(maps: Sequence[Array], most: int) -> tuple[Faces, Array]:
    """The faces at the highest local maxima of the heat, in input pixels, and their scores."""
    # Among the logits, since saturated scores would tie.
    logits = np.where(np.isfinite(np.concatenate(maps)).all(axis=0), maps[0][0], -np.inf)
    rows, columns = np.nonzero((logits == ndimage.maximum_filter(logits, 3)) & np.isfinite(logits))
    best = np.argsort(-logits[rows, columns], kind="stable")[:most]
    rows, columns = rows[best], columns[best]
    heat, size, offset, points = (values[:, rows, columns].T.astype(np.float64) for values in maps)
    cells = np.stack([columns, rows], axis=1)
    centres, sizes = cells + offset, SIZE_UNIT * np.exp(size.clip(max=_LARGEST_SIZE))
    boxes = np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)
    landmarks = cells[:, None] + points.reshape(-1, LANDMARKS, 2) * sizes[:, None]
    return Faces(boxes, landmarks).moved(STRIDE), special.expit(heat[:, 0])


def soft_nms(faces: Faces, scores: Array) -> tuple[Faces, Array]:
    """Each face, best first, lowers the scores of the rest by how much it overlaps them."""
    decay = np.exp(-(overlaps(faces.boxes, faces.boxes) ** 2) / _SIGMA)
    waiting, order, final = scores.copy(), [], []
    while waiting.max(initial=0) >= _LEAST_SCORE:
        best = waiting.argmax()
        order.append(best)
        final.append(waiting[best])
        waiting *= decay[best]
        waiting[best] = 0
    return faces[np.array(order, int)], np.array(final)
