"""Digests of trainable weights, which show whether the ranks hold the same model."""

from __future__ import annotations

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
