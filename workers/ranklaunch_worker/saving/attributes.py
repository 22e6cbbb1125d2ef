"""The plain values that an object holds, such as a callback's counters.

Only those that have changed since it was first seen are saved. The others are its settings, which the
script makes anew, and which its owner may change before resuming.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import pickle
import time
from collections import deque
from collections.abc import Iterator, MutableMapping
from typing import Any

# A copy of one of these would be cut off from the training.
_NEVER_COPIED = {"Cell", "Parameter", "Primitive", "Model", "Dataset", "Module", "Optimizer", "DataLoader"}
_ALWAYS_SAVED = {"_prefix"}  # ModelCheckpoint takes a new one when it finds its own earlier files
_A_YEAR = 365 * 86400


class Attributes:
    def __init__(self, owner: object) -> None:
        self._first = {name: hashlib.sha256(data).digest() for name, data in _pickled(owner)}
        self.left_out = [name for name in members(owner) if name not in self._first]

    def changed(self, owner: object) -> dict[Any, bytes]:
        return {
            name: data
            for name, data in _pickled(owner)
            if name in _ALWAYS_SAVED or hashlib.sha256(data).digest() != self._first.get(name)
        }


def members(owner: object) -> MutableMapping[Any, Any]:
    if isinstance(owner, dict):
        return owner
    return {"its items": owner} if isinstance(owner, (list, tuple, set, deque)) else vars(owner)


def restore(owner: object, changed: dict[Any, bytes]) -> None:
    """In place where that can be, since the script may know the same list under another name."""
    held = members(owner)
    for name, data in changed.items():
        old, new = held.get(name), pickle.loads(data)
        if isinstance(new, float) and abs(new - time.time()) < _A_YEAR:
            continue  # a reading of the clock, as TimeMonitor keeps
        if type(old) is type(new) and isinstance(new, (list, deque, dict, set)):
            held[name].clear()
            (held[name].extend if isinstance(new, (list, deque)) else held[name].update)(new)
        else:
            held[name] = new


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        for kind in type(value).__mro__:
            if kind.__name__ in _NEVER_COPIED and kind.__module__.startswith(("mindspore", "torch")):
                raise pickle.PicklingError
        return NotImplemented


def _pickled(owner: object) -> Iterator[tuple[Any, bytes]]:
    for name, value in list(members(owner).items()):
        with contextlib.suppress(Exception):  # such as an open file, which is no state of the training
            _Pickler(data := io.BytesIO()).dump(value)
            yield name, data.getvalue()
