"""MindSpore's parameters on their way into a checkpoint, and back."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn
from numpy.typing import NDArray

Array = NDArray[Any]
# An older MindSpore cannot even read a file that has one.
KNOWS_CRC = "crc_check" in inspect.signature(ms.load_checkpoint).parameters


def within(owner: object, depth: int = 2) -> Iterator[ms.Parameter]:
    """Those of a cell, or those that a callback, a schedule or a list holds. One may come several times."""
    if isinstance(owner, ms.Parameter):
        yield owner
    elif isinstance(owner, nn.Cell):
        yield from owner.get_parameters()
        yield from getattr(owner, "buffers", tuple)()
        for optimizer in _optimizers(owner):  # the experimental ones hide their rates from the cell
            yield from within(getattr(optimizer, "param_groups", ()))
    elif depth and isinstance(owner, (list, tuple, dict)):
        for member in owner.values() if isinstance(owner, dict) else owner:
            yield from within(member, depth - 1)


def of_optimizers(owner: object) -> set[int]:
    """The ids of their own state, without the weights that they train."""
    optimizers = list(_optimizers(owner)) if isinstance(owner, nn.Cell) else []
    weights = {id(weight) for optimizer in optimizers for weight in optimizer.parameters}
    return {id(one) for optimizer in optimizers for one in within(optimizer)} - weights


def copy(parameters: Mapping[str, ms.Parameter], copies: dict[str, Array]) -> None:
    """Over the copies of the last time: fresh memory would cost more than the copy does."""
    for name in copies.keys() - parameters.keys():
        del copies[name]
    for name, parameter in parameters.items():
        value = parameter.asnumpy()
        if name in copies and (copies[name].shape, copies[name].dtype) == (value.shape, value.dtype):
            np.copyto(copies[name], value)
        else:
            copies[name] = value.copy()


def types(parameters: Mapping[str, ms.Parameter]) -> dict[str, str]:
    return {name: str(parameter.dtype) for name, parameter in parameters.items()}


def read(path: Path) -> dict[str, Array]:
    checked = {"crc_check": True} if KNOWS_CRC else {}  # without it, a flipped bit loads silently
    return {name: value.asnumpy() for name, value in ms.load_checkpoint(str(path), **checked).items()}


def misfit(parameters: Mapping[str, ms.Parameter], values: Mapping[str, Array]) -> str | None:
    for name in sorted(parameters.keys() | values.keys()):
        if name not in values:
            return f"it lacks {name}"
        if name not in parameters:
            return f"it holds {name}, which this job does not have"
        if values[name].shape != parameters[name].shape:
            return f"its {name} has shape {values[name].shape}, not {parameters[name].shape}"
    return None


def assign(parameters: Mapping[str, ms.Parameter], values: Mapping[str, Array]) -> None:
    for name, parameter in parameters.items():
        # Not `set_data`: in PyNative mode, a step that is already compiled would keep the old tensor.
        ms.ops.assign(parameter, ms.Tensor(values[name]))


def _optimizers(cell: nn.Cell) -> Iterator[nn.Cell]:
    for _, inner in cell.cells_and_names():
        if any(kind.__name__ == "Optimizer" for kind in type(inner).__mro__):
            yield inner
