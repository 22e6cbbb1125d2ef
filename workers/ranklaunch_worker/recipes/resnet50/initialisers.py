"""The zoo's ways to draw first weights, by the names that `conv_init` and `dense_init` take."""

from __future__ import annotations

import math

import mindspore as ms
import numpy as np

from ranklaunch_worker.recipes.weights import he_normal, normal, uniform

_DENSE_DEVIATION = 0.01
_LEFT_BY_THE_CUT = 0.8796  # the deviation of a standard normal that is cut at 2


def conv_weight(kind: str, rng: np.random.Generator, inputs: int, outputs: int, kernel: int) -> ms.Tensor:
    shape, fan_in, fan_out = (outputs, inputs, kernel, kernel), inputs * kernel**2, outputs * kernel**2
    if kind == "xavier_uniform":
        return uniform(rng, shape, math.sqrt(6 / (fan_in + fan_out)))
    if kind == "truncated_normal":
        return _truncated_normal(rng, shape, fan_in**-0.5 / _LEFT_BY_THE_CUT)
    return he_normal(rng, shape, fan_out)


def dense_weight(kind: str, rng: np.random.Generator, inputs: int, outputs: int) -> ms.Tensor:
    shape = (outputs, inputs)
    if kind == "he_uniform":
        return uniform(rng, shape, inputs**-0.5)  # He's bound at the zoo's slope, the root of 5
    if kind == "truncated_normal":
        return _truncated_normal(rng, shape, _DENSE_DEVIATION)
    return normal(rng, shape, _DENSE_DEVIATION)


def _truncated_normal(rng: np.random.Generator, shape: tuple[int, ...], deviation: float) -> ms.Tensor:
    values = rng.standard_normal(shape, dtype=np.float32)
    while (outside := np.abs(values) > 2).any():
        values[outside] = rng.standard_normal(np.count_nonzero(outside), dtype=np.float32)
    return ms.Tensor(values * np.float32(deviation))
