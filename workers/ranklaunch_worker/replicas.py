"""Digests of trainable weights, which show whether the ranks hold the same model."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Iterable
from typing import Any


def digest_of(parameters: Iterable[Any]) -> str:
    """A digest of the values of MindSpore parameters, in the order given."""
    digest = hashlib.sha256()
    for parameter in parameters:
        digest.update(parameter.asnumpy().reshape(-1).view("uint8"))
    return digest.hexdigest()


def layout_of(parameters: Iterable[Any]) -> str:
    """A digest of names and shapes. Weights can be compared only where it is equal."""
    layout = [(parameter.name, tuple(parameter.shape)) for parameter in parameters]
    return hashlib.sha256(repr(layout).encode()).hexdigest()


def of_torch(named_parameters: Iterable[tuple[str, Any]]) -> tuple[str, str]:
    """The digests of the values and of the layout."""
    import torch

    values, layout = hashlib.sha256(), hashlib.sha256()
    for name, parameter in named_parameters:
        layout.update(repr((name, tuple(parameter.shape))).encode())
        data = parameter.detach().cpu().contiguous().view(-1).view(torch.uint8)
        values.update((ctypes.c_char * data.numel()).from_address(data.data_ptr()))  # it may have no NumPy
    return values.hexdigest(), layout.hexdigest()
