"""The U-Net generator and the 70x70 PatchGAN discriminator."""

from __future__ import annotations

import math

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from ranklaunch_worker.recipes.pix2pix.params import LEAST_DEPTH, Pix2PixParams
from ranklaunch_worker.recipes.weights import normal, uniform

_KERNEL = 4
_SLOPE = 0.2


def channels_at(level: int, width: int) -> int:
    return width << min(level, 3)


def mask_shapes(params: Pix2PixParams) -> list[tuple[int, int, int]]:
    """Of one sample's dropout masks, in the order in which the generator takes them."""
    levels = range(params.depth - 2, LEAST_DEPTH - 2, -1) if params.dropout else ()
    return [
        (channels_at(n - 1, params.width), params.image_size >> n, params.image_size >> n) for n in levels
    ]


class Layers:
    """Makes the layers as the parameters ask. Every convolution is 4x4 and has no bias."""

    def __init__(self, params: Pix2PixParams, rng: np.random.Generator) -> None:
        self.params, self.rng = params, rng

    def conv(self, inputs: int, outputs: int, stride: int = 2, padding: int = 1) -> nn.Cell:
        weight = self._first_weight(outputs, inputs)
        return nn.Conv2d(inputs, outputs, _KERNEL, stride, "pad", padding, weight_init=weight)

    def transposed_conv(self, inputs: int, outputs: int) -> nn.Cell:
        weight = self._first_weight(inputs, outputs)
        return nn.Conv2dTranspose(inputs, outputs, _KERNEL, 2, "pad", 1, weight_init=weight)

    def norm(self, channels: int) -> nn.Cell:
        if self.params.norm == "instance":
            return nn.GroupNorm(channels, channels)  # the same, and InstanceNorm2d has no CPU kernel
        return nn.BatchNorm2d(channels)

    def _first_weight(self, rows: int, columns: int) -> ms.Tensor:
        shape, gain = (rows, columns, _KERNEL, _KERNEL), self.params.init_gain or 0.02
        if self.params.init == "normal":
            return normal(self.rng, shape, gain)
        if self.params.init == "xavier":
            bound = gain * math.sqrt(6 / ((rows + columns) * _KERNEL**2))
            return uniform(self.rng, shape, bound)
        return ms.Tensor(np.full(shape, 0.001, np.float32))


class Stage(nn.Cell):
    """Padding other than zeros, a convolution and its norm. The activation is the caller's."""

    def __init__(self, conv: nn.Cell, norm: nn.Cell = None, pad: nn.Cell = None) -> None:
        super().__init__()
        self.pad, self.conv, self.norm = pad, conv, norm

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        if self.pad is not None:
            x = self.pad(x)
        x = self.conv(x)
        if self.norm is not None:
            x = self.norm(x).astype(x.dtype)  # under amp O2 the norm alone is float32
        return x


class Generator(nn.Cell):
    """`down[n]` and `up[n]` are the two sides of level n, where 0 is the outermost."""

    def __init__(self, width: int, depth: int, layers: Layers) -> None:
        super().__init__()
        self.depth = depth
        down, up = [], []
        for level in range(depth):
            is_first, is_last = level == 0, level == depth - 1
            outer, inner = 3 if is_first else channels_at(level - 1, width), channels_at(level, width)
            down.append(Stage(layers.conv(outer, inner), None if is_first or is_last else layers.norm(inner)))
            conv = layers.transposed_conv(inner if is_last else 2 * inner, outer)
            up.append(Stage(conv, None if is_first else layers.norm(outer)))
        self.down, self.up = nn.CellList(down), nn.CellList(up)

    def construct(self, source: ms.Tensor, *masks: ms.Tensor) -> ms.Tensor:
        """`masks` are the dropout of the second up layer and those after it."""
        x = self.down[0](source)
        skips: tuple[ms.Tensor, ...] = ()
        for level in range(1, self.depth):
            skips += (x,)
            x = self.down[level](_leaky_relu(x))
        for done in range(self.depth - 1):
            level = self.depth - 1 - done
            x = self.up[level](ops.relu(x))
            if 1 <= done <= len(masks):
                x = x * masks[done - 1]
            x = ops.cat((x, skips[level - 1]), 1)
        return ops.tanh(self.up[0](ops.relu(x)))


class Discriminator(nn.Cell):
    """A logit for each 70x70 patch: is `image` the real partner of `source` there?"""

    def __init__(self, width: int, pad_mode: str, layers: Layers) -> None:
        super().__init__()
        stages = [Stage(layers.conv(6, width))]
        for level, stride in enumerate((2, 2, 1), 1):
            inputs, outputs = channels_at(level - 1, width), channels_at(level, width)
            pad = None if pad_mode == "zeros" else nn.Pad(((0, 0), (0, 0), (1, 1), (1, 1)), pad_mode.upper())
            conv = layers.conv(inputs, outputs, stride, padding=1 if pad is None else 0)
            stages.append(Stage(conv, layers.norm(outputs), pad))
        self.stages = nn.CellList(stages)
        self.head = layers.conv(channels_at(3, width), 1, stride=1)

    def construct(self, source: ms.Tensor, image: ms.Tensor) -> ms.Tensor:
        x = ops.cat((source, image), 1)
        for stage in self.stages:
            x = _leaky_relu(stage(x))
        return self.head(x)


class Nets(nn.Cell):
    """Both in one cell, so that one file holds them."""

    def __init__(self, params: Pix2PixParams, rng: np.random.Generator) -> None:
        super().__init__()
        layers = Layers(params, rng)
        self.generator = Generator(params.width, params.depth, layers)
        self.discriminator = Discriminator(params.width, params.pad_mode, layers)


def _leaky_relu(x: ms.Tensor) -> ms.Tensor:
    return ops.leaky_relu(x, _SLOPE)
