"""Many small tensors treated as one.

On CPU this goes through NumPy: outside a graph, each MindSpore operator there costs about a millisecond.
On an accelerator the values stay on the card.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import mindspore as ms
import numpy as np
from mindspore import ops


def on_cpu() -> bool:
    return bool(ms.get_current_device().device_target == "CPU")


def flatten(tensors: Sequence[ms.Tensor]) -> ms.Tensor:
    if on_cpu():
        return ms.Tensor.from_numpy(np.concatenate([tensor.asnumpy().reshape(-1) for tensor in tensors]))
    return ops.concat([tensor.reshape(-1) for tensor in tensors])


def unflatten(flat: ms.Tensor, shapes: Sequence[tuple[int, ...]], divisor: int = 1) -> list[ms.Tensor]:
    sizes = [math.prod(shape) for shape in shapes]
    if on_cpu():
        arrays = np.split(flat.asnumpy() / np.float32(divisor), np.cumsum(sizes)[:-1])
        return [ms.Tensor.from_numpy(array.reshape(shape)) for array, shape in zip(arrays, shapes)]
    return [piece.reshape(shape) for piece, shape in zip(ops.split(flat / divisor, sizes), shapes)]


def add(these: Sequence[ms.Tensor], those: Sequence[ms.Tensor]) -> list[ms.Tensor]:
    if on_cpu():
        return [ms.Tensor.from_numpy(np.asarray(a.asnumpy() + b.asnumpy())) for a, b in zip(these, those)]
    return [a + b for a, b in zip(these, those)]


def all_finite(tensors: Sequence[ms.Tensor]) -> bool:
    if on_cpu():
        return all(np.isfinite(tensor.asnumpy()).all() for tensor in tensors)
    # Not `amp.all_finite`, which changes its method when a rank table is set.
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    return bool(ops.isfinite(flatten(floats)).all())
