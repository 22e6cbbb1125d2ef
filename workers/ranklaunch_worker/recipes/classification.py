"""What classifiers share. A sample is (label, the net's inputs...)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from ranklaunch_worker.train.data import Array, Sample
from ranklaunch_worker.train.recipe import Recipe


class Classifier(Recipe):
    def __init__(self, net: nn.Cell, classes: int, label_smoothing: float = 0.0) -> None:
        self.net = net
        self.classes = classes
        self.on = ms.Tensor(1 - label_smoothing, ms.float32)
        self.off = ms.Tensor(label_smoothing / (classes - 1), ms.float32)
        self.cross_entropy = nn.SoftmaxCrossEntropyWithLogits(reduction="mean")

    def loss(self, labels: ms.Tensor, *inputs: ms.Tensor) -> ms.Tensor:
        return self.cross_entropy(self.net(*inputs), ops.one_hot(labels, self.classes, self.on, self.off))

    def predict(self, labels: ms.Tensor, *inputs: ms.Tensor) -> ms.Tensor:
        return self.net(*inputs)

    def score(self, prediction: Array, sample: Sample) -> Mapping[str, Any]:
        # Ties and NaN count against the label, so that a constant output scores nothing.
        place = np.count_nonzero(~(prediction < prediction[sample[0]]))
        return {"top1": place <= 1, "top5": place <= 5}
