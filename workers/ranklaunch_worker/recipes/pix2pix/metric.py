"""Scores and sample images. A picture here is (3, height, width), from -1 to 1."""

from __future__ import annotations

import numpy as np

from ranklaunch_worker.train.data import Array

_LEAST_ERROR = 1e-10  # 100 dB: one perfect picture must not make the mean infinite


def errors(output: Array, target: Array) -> dict[str, float]:
    difference = output.astype(np.float64) - target
    relative_squared = np.square(difference / 2).mean()
    psnr = -10 * np.log10(np.maximum(relative_squared, _LEAST_ERROR))
    return {"l1": float(np.abs(difference).mean()), "psnr": float(psnr)}


def side_by_side(*pictures: Array) -> Array:
    row = np.concatenate(pictures, axis=2).transpose(1, 2, 0)
    pixels: Array = np.rint((row + 1) * 127.5).astype(np.uint8)
    return pixels
