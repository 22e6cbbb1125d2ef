"""The random generators that a script uses without naming them."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Mapping
from typing import Any, Callable

States = dict[str, Any]
_Access = tuple[Callable[[], Any], Callable[[Any], object]]


def states(dataset: object = None) -> States:
    return {name: get() for name, (get, _) in _generators(dataset).items()}


def restore(saved: Mapping[str, Any], dataset: object = None) -> None:
    for name, (_, put) in _generators(dataset).items():
        if name in saved:
            put(saved[name])


def used_since(earlier: Mapping[str, Any]) -> set[str]:
    return {name for name, now in states().items() if pickle.dumps(now) != pickle.dumps(earlier.get(name))}


def _generators(dataset: object) -> dict[str, _Access]:
    found: dict[str, _Access] = {}
    if python := sys.modules.get("random"):
        found["Python"] = python.getstate, python.setstate
    if numpy := sys.modules.get("numpy"):
        found["NumPy"] = numpy.random.get_state, numpy.random.set_state
    if (ms := sys.modules.get("mindspore")) and hasattr(ms, "get_rng_state"):
        found["MindSpore"] = (
            lambda: ms.get_rng_state().asnumpy().tolist(),
            lambda state: ms.set_rng_state(ms.Tensor(state, ms.uint8)),
        )
    if torch := sys.modules.get("torch"):

        def of_torch(get: Callable[[], Any], put: Callable[[Any], object]) -> _Access:
            return lambda: bytes(get().tolist()), lambda state: put(torch.ByteTensor(list(state)))

        found["torch"] = of_torch(torch.get_rng_state, torch.set_rng_state)
        for name in ("cuda", "npu"):
            if (cards := getattr(torch, name, None)) and cards.is_initialized():
                found[name] = of_torch(cards.get_rng_state, cards.set_rng_state)
        for name, owner in (("loader", dataset), ("sampler", getattr(dataset, "sampler", None))):
            if isinstance(own := getattr(owner, "generator", None), torch.Generator):
                found[name] = of_torch(own.get_state, own.set_state)
    return found
