from __future__ import annotations

from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from ranklaunch_worker.recipes.resnet50.initialisers import conv_weight, dense_weight
from ranklaunch_worker.recipes.resnet50.names import TORCH_MARK, torch_mark
from ranklaunch_worker.recipes.resnet50.params import ResNet50Params

_EXPANSION = 4


@dataclass(frozen=True)
class Layers:
    """Makes the layers in the job's convention. At stride 2, `same` pads less at the top and left."""

    params: ResNet50Params
    rng: np.random.Generator

    @property
    def like_torch(self) -> bool:
        return self.params.convention == "torch"

    def conv(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
        weight = conv_weight(self.params.conv_init, self.rng, inputs, outputs, kernel)
        mode, padding = ("pad", kernel // 2) if self.like_torch else ("same", 0)
        return nn.Conv2d(inputs, outputs, kernel, stride, mode, padding, weight_init=weight)

    def norm(self, channels: int, ends_block: bool = False) -> nn.BatchNorm2d:
        gamma = "zeros" if ends_block and self.params.zero_init_residual else "ones"
        return nn.BatchNorm2d(channels, eps=1e-5 if self.like_torch else 1e-4, momentum=0.9, gamma_init=gamma)

    def pool(self) -> nn.Cell:
        if self.like_torch:  # it follows a ReLU, so a border of zeros changes no maximum
            return nn.SequentialCell(nn.Pad(((0, 0), (0, 0), (1, 1), (1, 1))), nn.MaxPool2d(3, 2))
        return nn.MaxPool2d(3, 2, pad_mode="same")

    def dense(self, inputs: int, outputs: int) -> nn.Dense:
        weight = dense_weight(self.params.dense_init, self.rng, inputs, outputs)
        return nn.Dense(inputs, outputs, weight_init=weight, bias_init="zeros")


class Bottleneck(nn.Cell):
    def __init__(self, inputs: int, inner: int, stride: int, make: Layers) -> None:
        super().__init__()
        outputs = inner * _EXPANSION
        self.conv1 = make.conv(inputs, inner, 1)
        self.bn1 = make.norm(inner)
        self.conv2 = make.conv(inner, inner, 3, stride)
        self.bn2 = make.norm(inner)
        self.conv3 = make.conv(inner, outputs, 1)
        self.bn3 = make.norm(outputs, ends_block=True)
        if stride == 1 and inputs == outputs:
            self.down_sample_layer = nn.Identity()
        else:
            self.down_sample_layer = nn.SequentialCell(
                make.conv(inputs, outputs, 1, stride), make.norm(outputs)
            )

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        y = ops.relu(self.bn1(self.conv1(x)))
        y = ops.relu(self.bn2(self.conv2(y)))
        return ops.relu(self.bn3(self.conv3(y)) + self.down_sample_layer(x))


class ResNet50Net(nn.Cell):
    """The attribute names are the zoo's, and so the names in a checkpoint."""

    def __init__(self, params: ResNet50Params, classes: int, rng: np.random.Generator) -> None:
        super().__init__()
        make, width = Layers(params, rng), params.width

        def stage(blocks: int, inputs: int, inner: int, stride: int) -> nn.SequentialCell:
            shapes = [(inputs, inner, stride)] + [(inner * _EXPANSION, inner, 1)] * (blocks - 1)
            return nn.SequentialCell([Bottleneck(*shape, make) for shape in shapes])

        self.conv1 = make.conv(3, width, 7, 2)
        self.bn1 = make.norm(width)
        self.maxpool = make.pool()
        self.layer1 = stage(3, width, width, 1)
        self.layer2 = stage(4, 4 * width, 2 * width, 2)
        self.layer3 = stage(6, 8 * width, 4 * width, 2)
        self.layer4 = stage(3, 16 * width, 8 * width, 2)
        self.end_point = make.dense(32 * width, classes)
        if make.like_torch:
            self.torch_convention = ms.Parameter(
                ms.Tensor(torch_mark()), name=TORCH_MARK, requires_grad=False
            )

    def construct(self, images: ms.Tensor) -> ms.Tensor:
        x = self.maxpool(ops.relu(self.bn1(self.conv1(images))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.end_point(x.mean(axis=(2, 3)))
