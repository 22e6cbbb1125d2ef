"""One object of a script's training state: a net, an optimizer, a schedule, a callback or a plain dict."""

from __future__ import annotations

import io
import pickle
import sys
import weakref
from collections import Counter, deque
from collections.abc import Container
from typing import Any, Callable

from ranklaunch_worker.saving import attributes, randomness
from ranklaunch_worker.session import UsageError

_CONTAINERS = (dict, list, tuple, set, deque)


class Member:
    """It is held weakly, since the script may drop it, as between the folds of a cross-validation."""

    def __init__(self, owner: Any, key: str) -> None:
        """`key` names it in every attempt."""
        self.key = key
        self.is_callback = hasattr(owner, "on_train_begin")
        self.owner: Callable[[], Any] = lambda: owner
        is_container = isinstance(owner, _CONTAINERS)
        keeps_its_own = _is_cell(owner) or _has_state_dict(owner) or bool(randomness.access_to(owner))
        is_plain = not keeps_its_own and not hasattr(type(owner), "dtype")
        self._attributes = (
            attributes.Attributes(owner)
            if is_plain and (is_container or hasattr(owner, "__dict__"))
            else None
        )
        parameters = self.parameters()
        is_partial = not self._attributes or (is_container and {*self._attributes.left_out} - {*self._held()})
        if is_partial and not (keeps_its_own or parameters):
            raise UsageError(
                f"job.steps cannot restore the {type(owner).__name__} in `state`. List nets, optimizers and "
                "objects with a state_dict there, and put numbers or tensors into a dict."
            )
        if hasattr(type(owner), "__weakref__"):
            self.owner = weakref.ref(owner)
        rates = (name for name in parameters if name.startswith("learning_rate"))
        self.first_rates = {name: parameters[name].asnumpy().tobytes() for name in rates}

    def parameters(self) -> dict[str, Any]:
        """MindSpore's, by name. A plain object's are those of its cells, and those that it had at first."""
        if "mindspore" not in sys.modules:
            return {}
        from ranklaunch_worker.saving import parameters

        owners = [self.owner()]
        if self._attributes:
            held = attributes.members(self.owner())
            owners = [
                held[name] for name in held if name in self._attributes.left_out or _is_cell(held[name])
            ]
        counts: Counter[str] = Counter()
        return {
            unique(getattr(one, "name", None) or "buffer", counts): one
            for one in {id(one): one for one in parameters.within(owners, depth=3)}.values()
            if one.size
        }

    def dump(self, in_use: Container[int]) -> bytes:
        """All but its `parameters`. `in_use` are the ids of those of all members."""
        owner = self.owner()
        saved = _state_of(owner) if _has_state_dict(owner) else {}
        if access := randomness.access_to(owner):
            saved["generator"] = access[0]()
        if self._attributes and (changed := self._attributes.changed(owner, in_use)):
            saved["changed"] = changed
        if held := self._held():
            saved["held"] = {name: _state_of(one) for name, one in held.items()}
        if not saved:
            return b""
        if torch := sys.modules.get("torch"):
            torch.save(saved, data := io.BytesIO())
            return data.getvalue()
        return pickle.dumps(saved)

    def load(self, data: bytes, in_use: Container[int]) -> None:
        owner, saved = self.owner(), {}
        if data.startswith(b"PK"):  # torch writes an archive
            import torch

            saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
        elif data:
            saved = pickle.loads(data)
        if _has_state_dict(owner):
            _load_state(owner, saved)
        if access := randomness.access_to(owner):
            access[1](saved["generator"])
        if self._attributes:
            self._attributes.restore(owner, saved.get("changed", {}), in_use)
        for name, state in saved.get("held", {}).items():
            _load_state(attributes.members(owner)[name], state)

    def _held(self) -> dict[Any, Any]:
        """What a plain object holds that cannot be copied but has a `state_dict`, as an averaged net."""
        held = attributes.members(self.owner()) if self._attributes else {}
        return {name: one for name, one in held.items() if _has_state_dict(one) and _is_of_torch(one)}


def unique(name: str, counts: Counter[str]) -> str:
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}-{counts[name]}"


def _is_cell(owner: object) -> bool:
    return "mindspore" in sys.modules and isinstance(owner, sys.modules["mindspore"].nn.Cell)


def _has_state_dict(owner: object) -> bool:
    return hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict") and not _is_cell(owner)


def _is_of_torch(owner: object) -> bool:
    return any(kind.__module__.startswith("torch") for kind in type(owner).__mro__)


def _state_of(owner: Any) -> dict[str, Any]:
    # A loop may add up its gradients over several steps.
    is_net = _is_of_torch(owner) and hasattr(owner, "parameters")
    return {
        "state": owner.state_dict(),
        "gradients": [one.grad for one in owner.parameters()] if is_net else [],
    }


def _load_state(owner: Any, saved: dict[str, Any]) -> None:
    owner.load_state_dict(saved["state"])
    for one, gradient in zip(owner.parameters(), saved["gradients"]) if saved["gradients"] else ():
        one.grad = None if gradient is None else gradient.to(one.device)
