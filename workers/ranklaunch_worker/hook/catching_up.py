"""What an unchanged script does between its calls of `Model.train`, when a restart passes over some of them.

The net then has later weights than it had there. So an evaluation gives its result of the first time, and
a checkpoint file of the script's own is not written over.
"""

from __future__ import annotations

import functools
import os
import sys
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


def watch_saves(module: ModuleType) -> None:
    """For `mindspore.train.serialization`."""
    original = module.save_checkpoint

    @functools.wraps(original)
    def save_checkpoint(save_obj: Any, ckpt_file_name: str, *args: Any, **kwargs: Any) -> Any:
        if (training := _between_loops()) and training.is_catching_up:
            if any(os.path.exists(f"{ckpt_file_name}{end}") for end in ("", ".ckpt", ".safetensors")):
                return None
            session.warn("a file that the script saves between two loops is missing, and gets later weights")
        return original(save_obj, ckpt_file_name, *args, **kwargs)

    vars(module)["save_checkpoint"] = save_checkpoint


def _between_loops() -> Any:
    if not session.is_saved_by_us:
        return None
    training = sys.modules["ranklaunch_worker.saving.training"].of_this_process()
    return None if training.is_in_a_loop else training
