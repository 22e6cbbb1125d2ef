"""The plain values that an object holds, such as a callback's counters.

Only those that have changed since it was first seen are saved. The others are its settings, which the
script makes anew, and which its owner may change before resuming.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
import time
from collections import deque
from collections.abc import Container, MutableMapping
from typing import Any

# A copy of one of these would be cut off from the training.
_NEVER_COPIED = {"Cell", "Parameter", "Primitive", "Model", "Dataset", "Module", "Optimizer", "DataLoader"}
_ALWAYS_SAVED = {"_prefix"}  # ModelCheckpoint takes a new one when it finds its own earlier files
_A_YEAR = 365 * 86400


class Attributes:
    """`in_use` are the ids of the training's MindSpore parameters. Any others count as plain values."""

    def __init__(self, owner: object) -> None:
        self._first = _pickled(owner, None)
        self.left_out = [name for name in members(owner) if name not in self._first]

    def changed(self, owner: object, in_use: Container[int]) -> dict[Any, bytes]:
        now = _pickled(owner, in_use)
        return {
            name: now[name] for name in now if name in _ALWAYS_SAVED or now[name] != self._first.get(name)
        }

    def restore(self, owner: object, changed: dict[Any, bytes], in_use: Container[int]) -> None:
        """In place where that can be, since the script may know the same list under another name."""
        held = members(owner)
        changed_since = {
            name: self._first[name] for name in self.changed(owner, in_use) if name in self._first
        }
        for name, data in (changed_since | changed).items():
            new = pickle.loads(data)
            if any(isinstance(x, float) and abs(x - time.time()) < _A_YEAR for x in (new, held.get(name))):
                continue  # a reading of the clock, as TimeMonitor keeps
            if type(held.get(name)) is type(new) and isinstance(new, (list, deque, dict, set)):
                held[name].clear()
                (held[name].extend if isinstance(new, (list, deque)) else held[name].update)(new)
            else:
                held[name] = new


def members(owner: object) -> MutableMapping[Any, Any]:
    if isinstance(owner, dict):
        return owner
    return {"its items": owner} if isinstance(owner, (list, tuple, set, deque)) else vars(owner)


class _Pickler(pickle.Pickler):
    in_use: Container[int] | None = None

    def reducer_override(self, value: Any) -> Any:
        ms = sys.modules.get("mindspore")
        if (
            ms
            and isinstance(value, ms.Parameter)
            and self.in_use is not None
            and id(value) not in self.in_use
        ):
            return ms.Parameter, (value.asnumpy(), value.name, value.requires_grad)
        for kind in type(value).__mro__:
            if kind.__name__ in _NEVER_COPIED and kind.__module__.startswith(("mindspore", "torch")):
                raise pickle.PicklingError
        return NotImplemented


def _pickled(owner: object, in_use: Container[int] | None) -> dict[Any, bytes]:
    found = {}
    for name, value in list(members(owner).items()):
        with contextlib.suppress(Exception):  # such as an open file, which is no state of the training
            pickler = _Pickler(data := io.BytesIO())
            pickler.in_use = in_use
            pickler.dump(value)
            found[name] = data.getvalue()
    return found
