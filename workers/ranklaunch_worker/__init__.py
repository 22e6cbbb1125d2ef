"""What a training script may call. Everything is optional, and works without the launcher too."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ranklaunch_worker.session import report, should_stop

if TYPE_CHECKING:
    from ranklaunch_worker.checkpoints import checkpoint, latest_checkpoint
    from ranklaunch_worker.images import report_image
    from ranklaunch_worker.loops import steps

__all__ = ["checkpoint", "latest_checkpoint", "report", "report_image", "should_stop", "steps"]

# The start-up hook imports this package into every script. So what needs MindSpore, or modules that
# a script may have its own of (such as `random`), is imported on first use.
_LATE = {
    "Callback": "callback",
    "checkpoint": "checkpoints",
    "latest_checkpoint": "checkpoints",
    "report_image": "images",
    "steps": "loops",
}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LATE[name]}"), name)
