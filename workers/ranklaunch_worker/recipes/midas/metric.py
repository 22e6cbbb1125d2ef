"""Depth errors, after each prediction has been given the scale and shift that suit it best."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from PIL import Image

from ranklaunch_worker.recipes.midas.samples import Scene, resized
from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.data import Array

_TOLERATED_RATIO = 1.25
_ERRORS = ("bad_pixels", "abs_rel")
_UNKNOWN_COLOUR = (0, 0, 96)


def aligned_depth(prediction: Array, scene: Scene) -> Array:
    """The prediction as depth in the scene's unit and at its size. The scene must have a known pixel."""
    values = resized(prediction, scene.photo.size, Image.Resampling.BILINEAR).astype(np.float64)
    known = scene.known
    wanted = 1 / scene.depth[known].astype(np.float64)
    centred = values - values[known].mean()
    spread = np.square(centred[known]).sum()
    if spread == 0:  # as in the loss, a constant gets neither scale nor shift
        return np.full(values.shape, float(scene.cap))
    fitted = centred * (centred[known] * wanted).sum() / spread + wanted.mean()
    depth: Array = 1 / np.maximum(fitted, 1 / scene.cap)
    return depth


def errors(prediction: Array, scene: Scene) -> dict[str, float]:
    known = scene.known
    if not known.any():
        return dict.fromkeys(("scored", *_ERRORS), 0.0)
    ratio = aligned_depth(prediction, scene)[known] / scene.depth[known]
    good = np.maximum(ratio, 1 / ratio) <= _TOLERATED_RATIO  # so that NaN is bad
    return {"scored": 1.0, "bad_pixels": 100 * (~good).mean(), "abs_rel": np.abs(ratio - 1).mean()}


def mean_errors(scores: Mapping[str, Array]) -> dict[str, float]:
    """Over the frames that have a known pixel."""
    scored = scores["scored"] > 0
    if not scored.any():
        raise UsageError(
            "no frame of a validation set has a depth between 0 and its cap: check its depth maps"
        )
    return {name: float(scores[name][scored].mean(dtype=np.float64)) for name in _ERRORS}


def comparison(prediction: Array, scene: Scene) -> Array:
    """Photo, prediction and truth. The two maps share one scale, on which near is bright."""
    photo, known = np.asarray(scene.photo), scene.known
    predicted, true = (np.full_like(photo, _UNKNOWN_COLOUR) for _ in range(2))
    if known.any():
        nearness = 1 / scene.depth[known]
        limits = (nearness.min(), nearness.max())
        guessed = np.nan_to_num(1 / aligned_depth(prediction, scene))
        predicted[:] = np.interp(guessed, limits, (0, 255))[:, :, None]
        true[known] = np.interp(nearness, limits, (0, 255))[:, None]
    is_wide = scene.photo.width > 2 * scene.photo.height
    return np.concatenate([photo, predicted, true], axis=0 if is_wide else 1)
