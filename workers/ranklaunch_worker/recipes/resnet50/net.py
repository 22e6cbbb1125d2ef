from __future__ import annotations

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from ranklaunch_worker.recipes.weights import he_normal, normal


class Bottleneck(nn.Cell):
    def __init__(
        self, inputs: int, outputs: int, stride: int, zero_init_residual: bool, rng: np.random.Generator
    ) -> None:
        super().__init__()
        inner = outputs // 4
        self.conv1 = _conv(inputs, inner, 1, 1, rng)
        self.bn1 = _norm(inner)
        self.conv2 = _conv(inner, inner, 3, stride, rng)
        self.bn2 = _norm(inner)
        self.conv3 = _conv(inner, outputs, 1, 1, rng)
        self.bn3 = _norm(outputs, gamma="zeros" if zero_init_residual else "ones")
        if stride == 1 and inputs == outputs:
            self.down_sample_layer = nn.Identity()
        else:
            self.down_sample_layer = nn.SequentialCell(_conv(inputs, outputs, 1, stride, rng), _norm(outputs))

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        y = ops.relu(self.bn1(self.conv1(x)))
        y = ops.relu(self.bn2(self.conv2(y)))
        return ops.relu(self.bn3(self.conv3(y)) + self.down_sample_layer(x))


class ResNet50Net(nn.Cell):
    """The attribute names are the zoo's, and so the names in a checkpoint."""

    def __init__(self, classes: int, zero_init_residual: bool, rng: np.random.Generator) -> None:
        super().__init__()

        def stage(blocks: int, inputs: int, outputs: int, stride: int) -> nn.SequentialCell:
            shapes = [(inputs, outputs, stride)] + [(outputs, outputs, 1)] * (blocks - 1)
            return nn.SequentialCell([Bottleneck(*shape, zero_init_residual, rng) for shape in shapes])

        self.conv1 = _conv(3, 64, 7, 2, rng)
        self.bn1 = _norm(64)
        self.maxpool = nn.MaxPool2d(kernel_size=3, stride=2, pad_mode="same")
        self.layer1 = stage(3, 64, 256, 1)
        self.layer2 = stage(4, 256, 512, 2)
        self.layer3 = stage(6, 512, 1024, 2)
        self.layer4 = stage(3, 1024, 2048, 2)
        weight = normal(rng, (classes, 2048), 0.01)
        self.end_point = nn.Dense(2048, classes, weight_init=weight, bias_init="zeros")

    def construct(self, images: ms.Tensor) -> ms.Tensor:
        x = self.maxpool(ops.relu(self.bn1(self.conv1(images))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.end_point(x.mean(axis=(2, 3)))


def _conv(inputs: int, outputs: int, kernel: int, stride: int, rng: np.random.Generator) -> nn.Conv2d:
    weight = he_normal(rng, (outputs, inputs, kernel, kernel), fan=outputs * kernel * kernel)
    return nn.Conv2d(inputs, outputs, kernel, stride, pad_mode="same", weight_init=weight)


def _norm(channels: int, gamma: str = "ones") -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-4, momentum=0.9, gamma_init=gamma)
