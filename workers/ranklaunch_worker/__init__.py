"""What a training script may call. Everything is optional, and works without the launcher too."""

from __future__ import annotations

from typing import Any

from ranklaunch_worker.checkpoints import checkpoint, latest_checkpoint
from ranklaunch_worker.session import report, should_stop

__all__ = ["checkpoint", "latest_checkpoint", "report", "should_stop"]


def __getattr__(name: str) -> Any:
    # Callback derives from MindSpore's class, which takes seconds to import.
    if name == "Callback":
        from ranklaunch_worker.callback import Callback

        return Callback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
