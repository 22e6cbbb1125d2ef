"""The one trainer. Start reading at `loop.py`. The names here are for writing a recipe.

The launcher imports `params` to check a job, so what needs MindSpore or NumPy is imported on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train import options
from ranklaunch_worker.train.params import TrainParams

if TYPE_CHECKING:
    from ranklaunch_worker.train.data import Arrays, Dataset
    from ranklaunch_worker.train.recipe import Goal, Recipe

__all__ = ["Arrays", "Dataset", "Goal", "Recipe", "TrainParams", "UsageError", "options"]

_LATE = {"Arrays": "data", "Dataset": "data", "Goal": "recipe", "Recipe": "recipe"}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LATE[name]}"), name)
