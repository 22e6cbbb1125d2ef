"""What an unchanged script does between its loops, when a restart passes over some of them.

The net then has later weights than it had there. So an evaluation gives its result of the first time, and
a checkpoint file of the script's own is not written over.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ranklaunch_worker import session
from ranklaunch_worker.hook.mishaps import survived


def watch_evaluations(module: ModuleType) -> None:
    """For `mindspore.train`."""
    original, count = module.Model.eval, 0

    @functools.wraps(original)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        nonlocal count
        if (training := _between_loops()) is None:
            return original(*args, **kwargs)
        import pickle

        count += 1
        if training.is_catching_up and count <= len(training.evaluations):
            return pickle.loads(training.evaluations[count - 1])
        result = original(*args, **kwargs)
        with survived("remembering an evaluation"):
            training.evaluations[count - 1 :] = [pickle.dumps(result)]
        return result

    module.Model.eval = evaluate


def watch_saves(
    module: ModuleType, name: str, argument: str, before: Callable[[Any], None] = lambda path: None
) -> None:
    """For a framework's function whose second `argument` is the file. `before` hears of each."""
    original = getattr(module, name)

    @functools.wraps(original)
    def save(*args: Any, **kwargs: Any) -> Any:
        before(path := args[1] if len(args) > 1 else kwargs.get(argument))
        training = _between_loops() if isinstance(path, (str, os.PathLike)) else None
        if training and training.is_catching_up:
            if any(os.path.exists(f"{path}{end}") for end in ("", ".ckpt", ".safetensors")):
                return None
            session.warn("a file that the script saves between two loops is missing, and gets other weights")
        return original(*args, **kwargs)

    setattr(module, name, save)


def _between_loops() -> Any:
    if not session.is_saved_by_us:
        return None
    training = sys.modules["ranklaunch_worker.saving.training"].of_this_process()
    return None if training.is_in_a_loop else training
