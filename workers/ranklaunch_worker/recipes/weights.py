"""First weights, drawn with NumPy so that they follow from the seed alone on every kind of device."""

from __future__ import annotations

import math

import mindspore as ms
import numpy as np


def normal(rng: np.random.Generator, shape: tuple[int, ...], deviation: float) -> ms.Tensor:
    return ms.Tensor(rng.standard_normal(shape, dtype=np.float32) * np.float32(deviation))


def uniform(rng: np.random.Generator, shape: tuple[int, ...], bound: float) -> ms.Tensor:
    return ms.Tensor(rng.uniform(-bound, bound, shape).astype(np.float32))


def he_normal(rng: np.random.Generator, shape: tuple[int, ...], fan: int) -> ms.Tensor:
    return normal(rng, shape, math.sqrt(2 / fan))
