"""Weights from PyTorch under the zoo's names, and which convention a file's weights were trained in."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import numpy as np

from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.data import Array

# Shapes do not tell the conventions apart, so a net in torch's saves one more tensor, of this name.
TORCH_MARK = "torch_convention"

_TRAITS = {
    "torch": "symmetric padding and a BatchNorm epsilon of 1e-5",
    "zoo": "`same` padding and a BatchNorm epsilon of 1e-4",
}
_OF_A_NORM = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}
_BLOCK = r"(?:resnet\.)?encoder\.stages\.(\d)\.layers\.(\d+)"
_KIND = "(convolution|normalization)"


def torch_mark() -> Array:
    return np.ones(1, np.float32)


def adapted(weights: Mapping[str, Array], convention: str) -> dict[str, Array]:
    """Refuses weights of the other convention: they would load, and compute something else."""
    found = _convention_of(weights)
    if found not in (None, convention):
        raise UsageError(
            f"params.pretrained: these weights were trained with {_TRAITS[str(found)]}, and this net has "
            f"{_TRAITS[convention]}. Set params.convention to {found}"
        )
    if not _has(weights, ".running_var"):
        return dict(weights)
    renamed = {
        _zoo_name(name): value for name, value in weights.items() if not name.endswith("num_batches_tracked")
    }
    return {**renamed, TORCH_MARK: torch_mark()}


def _convention_of(names: Collection[str]) -> str | None:
    if _has(names, ".running_var") or _has(names, TORCH_MARK):
        return "torch"
    return "zoo" if _has(names, ".moving_variance") else None


def _has(names: Collection[str], ending: str) -> bool:
    return any(name.endswith(ending) for name in names)


def _zoo_name(name: str) -> str:
    layer, _, leaf = name.rpartition(".")
    layer = _timm_layer(layer).replace(".downsample.", ".down_sample_layer.")
    layer = re.sub(r"\bfc$", "end_point", layer)
    if re.search(r"\b(bn\d|down_sample_layer\.1)$", layer):
        leaf = _OF_A_NORM.get(leaf, leaf)
    return f"{layer}.{leaf}" if layer else leaf


def _timm_layer(layer: str) -> str:
    """A layer of transformers under the name that timm and torchvision give it."""
    short = {"convolution": "conv", "normalization": "bn"}
    if match := re.fullmatch(rf"(?:resnet\.)?embedder\.embedder\.{_KIND}", layer):
        return f"{short[match[1]]}1"
    if match := re.fullmatch(rf"{_BLOCK}\.layer\.(\d)\.{_KIND}", layer):
        return f"layer{int(match[1]) + 1}.{match[2]}.{short[match[4]]}{int(match[3]) + 1}"
    if match := re.fullmatch(rf"{_BLOCK}\.shortcut\.{_KIND}", layer):
        return f"layer{int(match[1]) + 1}.{match[2]}.downsample.{int(match[3] == 'normalization')}"
    return "fc" if layer == "classifier.1" else layer
