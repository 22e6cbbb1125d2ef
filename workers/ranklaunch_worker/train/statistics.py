"""The parameters that are not weights, such as BatchNorm's running statistics. Each rank has its own."""

from __future__ import annotations

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from ranklaunch_worker.train.data import Array
from ranklaunch_worker.train.tensors import flatten, unflatten

_OF_A_LAYER = ("weight", "bias", "gamma", "beta", "embedding_table")


def shared_by_ranks(net: nn.Cell) -> list[ms.Parameter]:
    """The trainable weights and the frozen ones."""
    return [parameter for parameter in net.get_parameters() if _is_shared(parameter)]


def _is_shared(parameter: ms.Parameter) -> bool:
    return bool(parameter.requires_grad or parameter.name.endswith(_OF_A_LAYER))


class Statistics:
    """All of them as one float32 vector, in the net's order."""

    def __init__(self, net: nn.Cell) -> None:
        self.parameters: list[ms.Parameter] = [each for each in net.get_parameters() if not _is_shared(each)]

    def read(self) -> Array:
        if not self.parameters:
            return np.zeros(0, np.float32)
        return np.array(flatten(self.parameters).asnumpy())

    def write(self, values: Array) -> None:
        if self.parameters:
            shapes = [parameter.shape for parameter in self.parameters]
            for parameter, value in zip(self.parameters, unflatten(ms.Tensor(values), shapes)):
                ops.assign(parameter, value)
