"""WIDER FACE's average precision: matching for each picture, then one curve for the whole set."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ranklaunch_worker.recipes.centerface.faces import overlaps
from ranklaunch_worker.train.data import Array

LEVELS = ("easy", "medium", "hard")
HIT, FALSE, IGNORED = 1, 0, -1
_THRESHOLDS = 1 - np.arange(1, 1001) / 1000
_NO_DETECTION = -1.0


def match(found: Array, truth: Array, levels: Array, iou: float) -> Array:
    """The outcome of each found box (columns, best first) at each level (rows).

    `levels` says which of the true boxes count at each level. Finding another is neither right nor wrong.
    """
    if not len(truth):  # the benchmark leaves such a picture out
        return np.full((len(LEVELS), len(found)), IGNORED)
    ious = overlaps(found, truth)
    close = np.flatnonzero(ious.max(axis=1) >= iou)
    faces = ious.argmax(axis=1)[close]
    _, first = np.unique(faces, return_index=True)
    outcomes = np.full((len(LEVELS), len(found)), FALSE)
    outcomes[:, close[first]] = HIT
    outcomes[:, close] = np.where(levels[:, faces], outcomes[:, close], IGNORED)
    return outcomes


def record(scores: Array, outcomes: Array, levels: Array, most: int) -> dict[str, Array]:
    """One picture's part, padded to `most` detections so that the ranks can exchange it."""
    lacking = most - len(scores)
    return {
        "scores": np.pad(scores, (0, lacking), constant_values=_NO_DETECTION),
        "outcomes": np.pad(outcomes, ((0, 0), (0, lacking)), constant_values=IGNORED),
        "faces": levels.sum(axis=1),
    }


def average_precisions(records: Mapping[str, Array]) -> dict[str, float]:
    """From every picture's `record`, stacked. A level without faces has none."""
    is_real = records["scores"] != _NO_DETECTION
    scores = records["scores"][is_real].astype(np.float64)
    if len(scores):
        scores = (scores - scores.min()) / (np.ptp(scores) or 1)
    counts = records["faces"].sum(axis=0, dtype=np.float64)
    return {
        f"ap_{level}": _area(scores, records["outcomes"][:, row][is_real], counts[row])
        for row, level in enumerate(LEVELS)
        if counts[row]
    }


def _area(scores: Array, outcomes: Array, faces: float) -> float:
    hits, false = (_reaching_each_threshold(scores[outcomes == kind]) for kind in (HIT, FALSE))
    precision = hits / np.maximum(hits + false, 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(np.diff(hits, prepend=0) @ envelope / faces)


def _reaching_each_threshold(scores: Array) -> Array:
    return len(scores) - np.searchsorted(np.sort(scores), _THRESHOLDS)
