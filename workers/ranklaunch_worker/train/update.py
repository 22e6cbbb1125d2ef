"""One optimizer step: gradients, their mean over the ranks, the update."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import mindspore as ms
from mindspore import nn, ops

from ranklaunch_worker.train.collectives import Group
from ranklaunch_worker.train.data import Batch
from ranklaunch_worker.train.params import TrainParams
from ranklaunch_worker.train.tensors import all_finite


def in_mode(function: Callable[..., Any], params: TrainParams) -> Callable[..., Any]:
    """Compile `function` if the mode asks for it."""
    return ms.jit(function) if params.mode == "graph" else function


class Update:
    def __init__(
        self, objective: nn.Cell, optimizer: nn.Optimizer, params: TrainParams, group: Group
    ) -> None:
        self.optimizer = optimizer
        self.group = group
        scale = params.loss_scale

        def scaled_loss(*batch: ms.Tensor) -> tuple[ms.Tensor, ms.Tensor]:
            loss = objective(*batch)
            return loss * scale, loss

        differentiate = ms.value_and_grad(scaled_loss, None, optimizer.parameters, has_aux=True)

        def gradients_of(*batch: ms.Tensor) -> tuple[ms.Tensor, Sequence[ms.Tensor]]:
            (_, loss), gradients = differentiate(*batch)
            if scale != 1:
                gradients = [gradient / scale for gradient in gradients]
            return loss, gradients

        self.gradients_of = in_mode(gradients_of, params)

    def __call__(self, batch: Batch, lr: float) -> tuple[float, bool]:
        """This rank's loss, and whether the step was finite on all ranks. If not, none of them applies it."""
        loss, gradients = self.gradients_of(*(ms.Tensor(array) for array in batch))
        # The loss rides along, so that the ranks reach one verdict without another message.
        averaged = self.group.average_gradients([*gradients, loss])
        finite = all_finite(averaged)
        if finite:
            ops.assign(self.optimizer.learning_rate, ms.Tensor(lr, ms.float32))
            self.optimizer(tuple(averaged[:-1]))
        return float(loss.asnumpy()), finite
