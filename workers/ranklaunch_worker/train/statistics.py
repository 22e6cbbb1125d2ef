"""The parameters that are not trained, such as BatchNorm's running statistics. Each rank has its own."""

from __future__ import annotations

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from ranklaunch_worker.train.data import Array
from ranklaunch_worker.train.tensors import flatten, unflatten


class Statistics:
    """All of them as one float32 vector, in the net's order."""

    def __init__(self, net: nn.Cell) -> None:
        self.parameters: list[ms.Parameter] = net.untrainable_params()

    def read(self) -> Array:
        if not self.parameters:
            return np.zeros(0, np.float32)
        return np.array(flatten(self.parameters).asnumpy())

    def write(self, values: Array) -> None:
        if self.parameters:
            shapes = [parameter.shape for parameter in self.parameters]
            for parameter, value in zip(self.parameters, unflatten(ms.Tensor(values), shapes)):
                ops.assign(parameter, value)
