"""The scale-and-shift-invariant loss. All tensors are (N, H, W); a mask is 1 where the target is known."""

from __future__ import annotations

import mindspore as ms
from mindspore import ops

_SPACINGS = (1, 2, 4, 8)


def invariant_loss(prediction: ms.Tensor, target: ms.Tensor, mask: ms.Tensor) -> dict[str, ms.Tensor]:
    residual = (_fitted(prediction, target, mask) - target) * mask
    squares = 0.5 * residual.square().sum() / _at_least_one(mask.sum())
    edges = 0.0
    for spacing in _SPACINGS:
        edges = edges + 0.5 * _roughness(_thinned(residual, spacing), _thinned(mask, spacing))
    return {"loss": squares + edges, "loss/squares": squares, "loss/edges": edges}


def _fitted(prediction: ms.Tensor, target: ms.Tensor, mask: ms.Tensor) -> ms.Tensor:
    """Each image under its least-squares scale and shift; 0 if it is constant.

    Solved about the means: the normal equations' determinant cancels badly in float32.
    """
    count = _at_least_one(_per_image(mask))
    centred = (prediction - _per_image(prediction * mask) / count) * mask
    level = _per_image(target * mask) / count
    spread = _per_image(centred.square())
    varies = (spread > 0).astype(spread.dtype)
    scale = _per_image(centred * (target - level)) / (spread + (1 - varies))
    return (scale * centred + level) * varies


def _roughness(residual: ms.Tensor, mask: ms.Tensor) -> ms.Tensor:
    across = (residual[:, :, 1:] - residual[:, :, :-1]).abs() * mask[:, :, 1:] * mask[:, :, :-1]
    down = (residual[:, 1:] - residual[:, :-1]).abs() * mask[:, 1:] * mask[:, :-1]
    return (across.sum() + down.sum()) / _at_least_one(mask.sum())


def _thinned(values: ms.Tensor, spacing: int) -> ms.Tensor:
    """`values[:, ::spacing, ::spacing]`, whose gradient fails on CPU."""
    count, height, width = values.shape
    cells = values.reshape(count, height // spacing, spacing, width // spacing, spacing)
    return cells[:, :, :1, :, :1].squeeze((2, 4))


def _per_image(values: ms.Tensor) -> ms.Tensor:
    return values.sum(axis=(1, 2), keepdims=True)


def _at_least_one(count: ms.Tensor) -> ms.Tensor:
    return ops.maximum(count, ops.ones_like(count))
