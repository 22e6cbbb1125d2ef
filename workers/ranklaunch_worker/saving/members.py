"""One object of a script's training state: a net, an optimizer, a schedule, a callback or a plain dict."""

from __future__ import annotations

import io
import pickle
import sys
import weakref
from collections import Counter, deque
from typing import Any, Callable

from ranklaunch_worker.saving import attributes
from ranklaunch_worker.session import UsageError

_STATE_METHODS = (("state_dict", "load_state_dict"), ("get_state", "set_state"), ("getstate", "setstate"))
_CONTAINERS = (dict, list, tuple, set, deque)


class Member:
    """It is held weakly, since the script may drop it, as between the folds of a cross-validation."""

    def __init__(self, owner: Any, key: str) -> None:
        """`key` names it in every attempt."""
        self.key = key
        self.is_cell = "mindspore" in sys.modules and isinstance(owner, sys.modules["mindspore"].nn.Cell)
        methods = (pair for pair in _STATE_METHODS if all(hasattr(owner, name) for name in pair))
        self._methods = None if self.is_cell else next(methods, None)
        self._is_generator = hasattr(owner, "bit_generator")  # NumPy's
        is_plain = not (self.is_cell or self._methods or self._is_generator or hasattr(owner, "dtype"))
        is_container = isinstance(owner, _CONTAINERS)
        is_plain = is_plain and (is_container or hasattr(owner, "__dict__"))
        self._attributes = attributes.Attributes(owner) if is_plain else None
        self.owner: Callable[[], Any] = lambda: owner
        parameters = self.parameters()
        is_partial = self._attributes is None or (is_container and self._attributes.left_out)
        if is_partial and not (self.is_cell or self._methods or self._is_generator or parameters):
            raise UsageError(
                f"job.steps cannot restore the {type(owner).__name__} in `state`. List nets, optimizers and "
                "objects with a state_dict there, and put numbers or tensors into a dict."
            )
        self.is_essential = not hasattr(owner, "on_train_begin")  # a script's callbacks may come and go
        if hasattr(type(owner), "__weakref__"):
            self.owner = weakref.ref(owner)
        rates = (name for name in parameters if name.startswith("learning_rate"))
        self.first_rates = {name: parameters[name].asnumpy().tobytes() for name in rates}

    def parameters(self) -> dict[str, Any]:
        """MindSpore's, by name."""
        if "mindspore" not in sys.modules or self._methods:
            return {}
        from ranklaunch_worker.saving import parameters

        owner = self.owner()
        held = (
            parameters.within(attributes.members(owner), 3) if self._attributes else parameters.within(owner)
        )
        counts: Counter[str] = Counter()
        return {
            unique(getattr(one, "name", None) or "buffer", counts): one
            for one in {id(one): one for one in held}.values()
            if one.size
        }

    def dump(self) -> bytes:
        """All but MindSpore's parameters."""
        owner = self.owner()
        if self._is_generator:
            return pickle.dumps(owner.bit_generator.state)
        if not self._methods:
            changed = self._attributes and self._attributes.changed(owner)
            return pickle.dumps(changed) if changed else b""
        state = getattr(owner, self._methods[0])()
        if not (torch := sys.modules.get("torch")):
            return pickle.dumps(state)
        # A loop may add up its gradients over several steps.
        gradients = [one.grad for one in owner.parameters()] if isinstance(owner, torch.nn.Module) else None
        torch.save({"state": state, "gradients": gradients}, data := io.BytesIO())
        return data.getvalue()

    def load(self, data: bytes) -> None:
        owner = self.owner()
        if self._is_generator:
            owner.bit_generator.state = pickle.loads(data)
        elif not self._methods:
            attributes.restore(owner, pickle.loads(data))
        elif not (torch := sys.modules.get("torch")):
            getattr(owner, self._methods[1])(pickle.loads(data))
        else:
            saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
            getattr(owner, self._methods[1])(saved["state"])
            for one, gradient in zip(owner.parameters(), saved["gradients"]) if saved["gradients"] else ():
                one.grad = None if gradient is None else gradient.to(one.device)


def unique(name: str, counts: Counter[str]) -> str:
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}-{counts[name]}"
