"""Random generators that a script need not name: the libraries', its global ones, its data's."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Callable

States = dict[str, Any]
_Access = tuple[Callable[[], Any], Callable[[Any], object]]


def states(dataset: object) -> States:
    return {name: get() for name, (get, _) in _generators(dataset).items()}


def restore(saved: Mapping[str, Any], dataset: object) -> None:
    for name, (_, put) in _generators(dataset).items():
        if name in saved:
            put(saved[name])


def used_since(earlier: Mapping[str, Any], dataset: object) -> set[str]:
    return {name for name, now in states(dataset).items() if _plain(now) != _plain(earlier.get(name))}


def access_to(generator: Any) -> _Access | None:
    """How to get and to set its state. None if it is no generator of Python, NumPy or torch."""
    if type(generator).__name__ not in ("Random", "RandomState", "Generator"):
        return None
    kind = type(generator).__module__.partition(".")[0], type(generator).__name__
    if kind == ("random", "Random"):
        return generator.getstate, generator.setstate
    if kind == ("numpy", "RandomState"):
        return generator.get_state, generator.set_state
    if kind == ("numpy", "Generator"):
        bits = generator.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return _of_torch(generator.get_state, generator.set_state) if kind == ("torch", "Generator") else None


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
        found["torch"] = _of_torch(torch.get_rng_state, torch.set_rng_state)
        for name in ("cuda", "npu"):
            if (cards := getattr(torch, name, None)) and cards.is_initialized():
                found[name] = _of_torch(cards.get_rng_state, cards.set_rng_state)
    holders: list[object] = [sys.modules["__main__"]]
    for part in _parts_of(dataset):
        holders += part, type(part), sys.modules.get(type(part).__module__)
    for number, holder in enumerate(holders):
        for name, value in list(getattr(holder, "__dict__", {}).items()):
            if access := access_to(value):
                found[f"{number} {name}"] = access
    return found


def _parts_of(dataset: object) -> Iterator[object]:
    """A loader or a pipeline, with its samplers and its sources."""
    yield dataset
    held = getattr(dataset, "__dict__", {})
    children = held["children"] if hasattr(dataset, "create_tuple_iterator") else ()
    for part in (*children, *(held.get(name) for name in ("dataset", "source", "sampler"))):
        if part is not None and part is not dataset:
            yield from _parts_of(part)


def _plain(state: object) -> str:
    return json.dumps(state, default=lambda array: list(map(int, array)))


def _of_torch(get: Callable[[], Any], put: Callable[[Any], object]) -> _Access:
    return lambda: bytes(get().tolist()), lambda state: put(sys.modules["torch"].ByteTensor(list(state)))
