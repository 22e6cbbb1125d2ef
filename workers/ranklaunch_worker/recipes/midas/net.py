"""The attribute names are the zoo's, and so the names in a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from ranklaunch_worker.recipes.weights import he_normal, normal

_LEAST_HEAD_CHANNELS = 8  # of fewer, all could start dead


class MidasNet(nn.Cell):
    """Photos (N, 3, H, W) to inverse depth (N, H, W), up to scale and shift. Full size is width 64."""

    def __init__(self, width: int, blocks: Sequence[int], rng: np.random.Generator) -> None:
        super().__init__()
        features = 4 * width

        def stage(count: int, inputs: int, outputs: int, stride: int) -> nn.SequentialCell:
            shapes = [(inputs, outputs, stride)] + [(outputs, outputs, 1)] * (count - 1)
            return nn.SequentialCell([Bottleneck(*shape, width // 2, rng) for shape in shapes])

        self.backbone_conv = _encoder_conv(3, width, 7, rng, stride=2)
        self.backbone_bn = nn.BatchNorm2d(width)
        self.backbone_maxpool = nn.MaxPool2d(kernel_size=3, stride=2, pad_mode="same")
        self.backbone_layer1 = stage(blocks[0], width, features, 1)
        self.backbone_layer2 = stage(blocks[1], features, 2 * features, 2)
        self.backbone_layer3 = stage(blocks[2], 2 * features, 4 * features, 2)
        self.backbone_layer4 = stage(blocks[3], 4 * features, 8 * features, 2)
        self.layer1_rn_scratch = _decoder_conv(features, features, rng, bias=False)
        self.layer2_rn_scratch = _decoder_conv(2 * features, features, rng, bias=False)
        self.layer3_rn_scratch = _decoder_conv(4 * features, features, rng, bias=False)
        self.layer4_rn_scratch = _decoder_conv(8 * features, features, rng, bias=False)
        self.refinenet4_scratch = Fusion(features, rng)
        self.refinenet3_scratch = Fusion(features, rng)
        self.refinenet2_scratch = Fusion(features, rng)
        self.refinenet1_scratch = Fusion(features, rng)
        self.output_conv_scratch = _head(features, rng)

    def construct(self, photos: ms.Tensor) -> ms.Tensor:
        stem = self.backbone_maxpool(ops.relu(self.backbone_bn(self.backbone_conv(photos))))
        stage1 = self.backbone_layer1(stem)
        stage2 = self.backbone_layer2(stage1)
        stage3 = self.backbone_layer3(stage2)
        stage4 = self.backbone_layer4(stage3)
        path = self.refinenet4_scratch(self.layer4_rn_scratch(stage4))
        path = self.refinenet3_scratch(path, self.layer3_rn_scratch(stage3))
        path = self.refinenet2_scratch(path, self.layer2_rn_scratch(stage2))
        path = self.refinenet1_scratch(path, self.layer1_rn_scratch(stage1))
        return self.output_conv_scratch(path).squeeze(1)


class Bottleneck(nn.Cell):
    def __init__(self, inputs: int, outputs: int, stride: int, groups: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.conv1 = _encoder_conv(inputs, outputs, 1, rng)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _encoder_conv(outputs, outputs, 3, rng, stride, groups)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv3 = _encoder_conv(outputs, outputs, 1, rng)
        # Each block starts as its shortcut, or 33 of them would overflow float16 before BatchNorm settles.
        self.bn3 = nn.BatchNorm2d(outputs, gamma_init="zeros")
        self.down_sample = nn.Identity() if inputs == outputs else Shortcut(inputs, outputs, stride, rng)

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        y = ops.relu(self.bn1(self.conv1(x)))
        y = ops.relu(self.bn2(self.conv2(y)))
        return ops.relu(self.bn3(self.conv3(y)) + self.down_sample(x))


class SplitConv(nn.Conv2d):
    """The same weight, applied one group at a time: on Ascend, `Conv2d` takes only depthwise groups."""

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        inputs = ops.split(x, self.in_channels // self.group, 1)
        weights = ops.split(self.weight, self.out_channels // self.group, 0)
        parts = [
            ops.conv2d(inputs[group], weights[group], None, self.stride, "pad", self.padding)
            for group in range(self.group)
        ]
        return ops.cat(parts, 1)


class Shortcut(nn.Cell):
    def __init__(self, inputs: int, outputs: int, stride: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.conv = _encoder_conv(inputs, outputs, 1, rng, stride)
        self.bn = nn.BatchNorm2d(outputs)

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        return self.bn(self.conv(x))


class Fusion(nn.Cell):
    """The deepest has no skip and never uses its first unit, which the zoo's files hold all the same."""

    def __init__(self, features: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.resConfUnit1 = ResidualUnit(features, rng)
        self.resConfUnit2 = ResidualUnit(features, rng)
        self.enlarge = Enlarge()

    def construct(self, path: ms.Tensor, skip: ms.Tensor = None) -> ms.Tensor:
        if skip is not None:
            path = path + self.resConfUnit1(skip)
        return self.enlarge(self.resConfUnit2(path))


class ResidualUnit(nn.Cell):
    def __init__(self, features: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.conv1 = _decoder_conv(features, features, rng)
        self.conv2 = _decoder_conv(features, features, rng)

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        return x + self.conv2(ops.relu(self.conv1(ops.relu(x))))


class Enlarge(nn.Cell):
    def construct(self, x: ms.Tensor) -> ms.Tensor:
        return ops.interpolate(x, (2 * x.shape[2], 2 * x.shape[3]), mode="bilinear", align_corners=False)


def _head(features: int, rng: np.random.Generator) -> nn.SequentialCell:
    hidden = max(features // 8, _LEAST_HEAD_CHANNELS)
    # The loss has no gradient for a constant output, so a last ReLU that starts dead would stay dead.
    # With weights that are not negative and a positive bias, it starts alive at every pixel of any photo.
    weight = normal(rng, (1, hidden, 1, 1), hidden**-0.5).abs()
    return nn.SequentialCell(
        _decoder_conv(features, features // 2, rng),
        Enlarge(),
        _decoder_conv(features // 2, hidden, rng),
        nn.ReLU(),
        nn.Conv2d(hidden, 1, 1, has_bias=True, weight_init=weight, bias_init="ones"),
        nn.ReLU(),
    )


def _encoder_conv(
    inputs: int, outputs: int, kernel: int, rng: np.random.Generator, stride: int = 1, groups: int = 1
) -> nn.Conv2d:
    weight = he_normal(rng, (outputs, inputs // groups, kernel, kernel), fan=inputs // groups * kernel**2)
    kind = SplitConv if groups > 1 and ms.get_context("device_target") == "Ascend" else nn.Conv2d
    return kind(inputs, outputs, kernel, stride, "pad", kernel // 2, group=groups, weight_init=weight)


def _decoder_conv(inputs: int, outputs: int, rng: np.random.Generator, bias: bool = True) -> nn.Conv2d:
    # Half of He's deviation: the decoder has no norm, and its sums would grow with every unit.
    weight = he_normal(rng, (outputs, inputs, 3, 3), fan=4 * inputs * 9)
    start = "zeros" if bias else None
    return nn.Conv2d(inputs, outputs, 3, 1, "pad", 1, has_bias=bias, weight_init=weight, bias_init=start)
