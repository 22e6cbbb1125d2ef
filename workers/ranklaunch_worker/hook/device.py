"""Whether a rank is on the device that its job asked for. Frameworks fall back to the CPU in silence."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import Any

_OR_THE_CPU = "To train on the CPU, set resources.device: cpu."
_MINDSPORE_REMEDIES = {
    "ascend": "Source CANN's set_env.sh in the spec's `setup`",
    "gpu": "Put CUDA's lib64 on LD_LIBRARY_PATH in the spec's `setup`",
}


def of_mindspore() -> str | None:
    """What is wrong, if anything."""
    asked = os.environ.get("LAUNCH_DEVICE", "cpu")
    if asked == "cpu" or (found := sys.modules["mindspore"].get_context("device_target")).lower() == asked:
        return None
    return (
        f"the job is for {asked}, but MindSpore is on {found}. {_MINDSPORE_REMEDIES[asked]}, and check that "
        f"the script does not choose {found} itself. {_OR_THE_CPU}"
    )


def of_torch(replicated: Iterable[Any] = ()) -> str | None:
    """`replicated` are the weights of a DDP. An optimizer's say nothing, as they may be offloaded."""
    if (asked := os.environ.get("LAUNCH_DEVICE", "cpu")) == "cpu":
        return None
    cards = getattr(sys.modules["torch"], "npu" if asked == "ascend" else "cuda", None)
    if cards is None or not cards.is_available():
        remedy = (
            "Import torch_npu, after set_env.sh in `setup`" if asked == "ascend" else "Install a CUDA build"
        )
        return f"the job is for {asked}, but this torch has no such card. {remedy}. {_OR_THE_CPU}"
    if {weight.device.type for weight in replicated} == {"cpu"}:
        return f"the job is for {asked}, but the model is on the CPU. Move it to its card. {_OR_THE_CPU}"
    return None
