from __future__ import annotations

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from ranklaunch_worker.recipes.uci_digits import CLASSES, SIDE
from ranklaunch_worker.recipes.weights import he_normal


class DigitsNet(nn.Cell):
    """Two hidden layers. `mask`, if given, is the dropout of the second."""

    def __init__(self, width: int, batch_norm: bool, rng: np.random.Generator) -> None:
        super().__init__()
        self.fc1 = _dense(SIDE * SIDE, width, rng, bias=not batch_norm)
        self.bn1 = nn.BatchNorm1d(width) if batch_norm else nn.Identity()
        self.fc2 = _dense(width, width, rng, bias=not batch_norm)
        self.bn2 = nn.BatchNorm1d(width) if batch_norm else nn.Identity()
        self.head = _dense(width, CLASSES, rng, bias=True)

    def construct(self, pixels: ms.Tensor, mask: ms.Tensor = None) -> ms.Tensor:
        x = ops.relu(self.bn1(self.fc1(pixels)))
        x = ops.relu(self.bn2(self.fc2(x)))
        if mask is not None:
            x = x * mask
        return self.head(x)


def _dense(inputs: int, outputs: int, rng: np.random.Generator, bias: bool) -> nn.Dense:
    weight = he_normal(rng, (outputs, inputs), fan=inputs)
    return nn.Dense(inputs, outputs, weight_init=weight, bias_init="zeros", has_bias=bias)
