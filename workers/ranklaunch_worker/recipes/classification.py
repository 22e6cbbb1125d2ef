"""What classifiers share. A sample is (label, the net's inputs...)."""

from __future__ import annotations

from collections.abc import Mapping

import mindspore as ms
from mindspore import nn, ops

from ranklaunch_worker.train.data import Array, Batch
from ranklaunch_worker.train.recipe import Recipe


class CrossEntropy(nn.Cell):
    """The mean over the batch, against targets of 1 - smoothing and smoothing / (classes - 1)."""

    def __init__(self, net: nn.Cell, classes: int, smoothing: float) -> None:
        super().__init__(auto_prefix=False)  # keeps the net's parameter names
        self.net = net
        self.classes = classes
        self.on = ms.Tensor(1 - smoothing, ms.float32)
        self.off = ms.Tensor(smoothing / (classes - 1), ms.float32)
        self.loss = nn.SoftmaxCrossEntropyWithLogits(reduction="mean")

    def construct(self, labels: ms.Tensor, *inputs: ms.Tensor) -> ms.Tensor:
        return self.loss(self.net(*inputs), ops.one_hot(labels, self.classes, self.on, self.off))


class Logits(nn.Cell):
    def __init__(self, net: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.net = net

    def construct(self, labels: ms.Tensor, *inputs: ms.Tensor) -> ms.Tensor:
        return self.net(*inputs)


class Classifier(Recipe):
    metrics = ("top1",)

    def __init__(self, net: nn.Cell, classes: int, label_smoothing: float = 0.0) -> None:
        self.net = net
        self.objective = CrossEntropy(net, classes, label_smoothing)
        self.predictor = Logits(net)

    def score(self, prediction: ms.Tensor, batch: Batch) -> Mapping[str, Array]:
        return {"top1": prediction.asnumpy().argmax(axis=1) == batch[0]}
