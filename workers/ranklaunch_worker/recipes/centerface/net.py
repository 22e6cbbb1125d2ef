"""The attribute names and the nesting are the zoo's, and so are the names in a checkpoint."""

from __future__ import annotations

import math
import re

import mindspore as ms
import numpy as np
from mindspore import nn

from ranklaunch_worker.recipes.centerface.faces import LANDMARKS
from ranklaunch_worker.recipes.weights import he_normal, normal, uniform

# For each map that feeds the neck: runs of blocks as (expansion, channels, repeats, first stride).
_STAGES = (
    ((1, 16, 1, 1), (6, 24, 2, 2)),
    ((6, 32, 3, 2),),
    ((6, 64, 4, 2), (6, 96, 3, 1)),
    ((6, 160, 3, 2), (6, 320, 1, 1)),
)
_STEM_CHANNELS, _NECK_CHANNELS = 32, 64
_BACKBONE_FILE = re.compile(r"(?:.*\.)?backbone\.features\.(\d+)\.(.+)")


class Unit(nn.Cell):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.features = nn.SequentialCell(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU6())

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        return self.features(x)


class InvertedResidual(nn.Cell):
    def __init__(
        self, inputs: int, outputs: int, expansion: int, stride: int, rng: np.random.Generator
    ) -> None:
        super().__init__()
        inner = inputs * expansion
        layers = [Unit(_conv(inputs, inner, 1, rng))] if expansion > 1 else []
        depthwise = Unit(_conv(inner, inner, 3, rng, stride, groups=inner))
        self.conv = nn.SequentialCell(
            *layers, depthwise, _conv(inner, outputs, 1, rng), nn.BatchNorm2d(outputs)
        )
        self.has_shortcut = stride == 1 and inputs == outputs

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        if self.has_shortcut:
            return x + self.conv(x)
        return self.conv(x)


class MobileNetV2(nn.Cell):
    """Gives the maps at strides 4, 8, 16 and 32."""

    def __init__(self, width: float, rng: np.random.Generator) -> None:
        super().__init__()
        inputs = _scaled(_STEM_CHANNELS, width)
        stages: list[list[nn.Cell]] = [[Unit(_conv(3, inputs, 3, rng, stride=2))], [], [], []]
        self.channels = []
        for blocks, runs in zip(stages, _STAGES):
            for expansion, channels, repeats, first_stride in runs:
                for stride in [first_stride] + [1] * (repeats - 1):
                    blocks.append(InvertedResidual(inputs, _scaled(channels, width), expansion, stride, rng))
                    inputs = _scaled(channels, width)
            self.channels.append(inputs)
        self.need_fp1, self.need_fp2, self.need_fp3, self.need_fp4 = map(nn.SequentialCell, stages)

    def construct(self, images: ms.Tensor) -> tuple[ms.Tensor, ...]:
        by4 = self.need_fp1(images)
        by8 = self.need_fp2(by4)
        by16 = self.need_fp3(by8)
        return by4, by8, by16, self.need_fp4(by16)


class Merge(nn.Cell):
    def __init__(self, channels: int, skip_channels: int, rng: np.random.Generator) -> None:
        super().__init__()
        bound = 1 / math.sqrt(channels * 4)  # He uniform with a = sqrt(5)
        weight = uniform(rng, (channels, channels, 2, 2), bound)
        self.up = _activated(nn.Conv2dTranspose(channels, channels, 2, stride=2, weight_init=weight))
        self.conv = _activated(_conv(skip_channels, channels, 1, rng))

    def construct(self, coarse: ms.Tensor, skip: ms.Tensor) -> ms.Tensor:
        return self.up(coarse) + self.conv(skip)


class Neck(nn.Cell):
    def __init__(self, inputs: list[int], channels: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.conv = _activated(_conv(inputs[3], channels, 1, rng))
        self.up1, self.up2, self.up3 = (Merge(channels, skip, rng) for skip in inputs[2::-1])
        self.conv_last = _activated(_conv(channels, channels, 3, rng), eps=1e-5, momentum=0.99)

    def construct(self, by4: ms.Tensor, by8: ms.Tensor, by16: ms.Tensor, by32: ms.Tensor) -> ms.Tensor:
        return self.conv_last(self.up3(self.up2(self.up1(self.conv(by32), by16), by8), by4))


class CenterFaceNet(nn.Cell):
    """Gives the maps of heat (as logits), size, offset and landmarks."""

    def __init__(self, width: float, heat_prior: float, rng: np.random.Generator) -> None:
        super().__init__()
        channels = _scaled(_NECK_CHANNELS, width)

        def head(outputs: int, bias: float = 0.0) -> nn.Conv2d:
            weight = normal(rng, (outputs, channels, 1, 1), 0.001)
            return nn.Conv2d(channels, outputs, 1, has_bias=True, weight_init=weight, bias_init=bias)

        self.base = MobileNetV2(width, rng)
        self.dla_up = Neck(self.base.channels, channels, rng)
        self.hm_head = nn.SequentialCell([head(1, math.log(heat_prior / (1 - heat_prior)))])
        self.wh_head = head(2)
        self.off_head = head(2)
        self.kps_head = head(2 * LANDMARKS)

    def construct(self, images: ms.Tensor) -> tuple[ms.Tensor, ...]:
        x = self.dla_up(*self.base(images))
        return self.hm_head(x), self.wh_head(x), self.off_head(x), self.kps_head(x)

    def own_name(self, name: str) -> str:
        """The zoo's backbone files count the blocks straight through, where we count them by stage."""
        if match := _BACKBONE_FILE.fullmatch(name):
            entry = int(match[1])
            for stage, blocks in self.base.name_cells().items():
                if entry < len(blocks):
                    return f"base.{stage}.{entry}.{match[2]}"
                entry -= len(blocks)
        return name


def _scaled(channels: int, width: float) -> int:
    return 8 * math.ceil(channels * width / 8)


def _conv(
    inputs: int, outputs: int, kernel: int, rng: np.random.Generator, stride: int = 1, groups: int = 1
) -> nn.Conv2d:
    weight = he_normal(rng, (outputs, inputs // groups, kernel, kernel), fan=outputs * kernel * kernel)
    return nn.Conv2d(inputs, outputs, kernel, stride, "pad", kernel // 2, group=groups, weight_init=weight)


def _activated(conv: nn.Cell, eps: float = 1e-3, momentum: float = 0.9) -> nn.SequentialCell:
    return nn.SequentialCell(conv, nn.BatchNorm2d(conv.out_channels, eps, momentum), nn.ReLU())
