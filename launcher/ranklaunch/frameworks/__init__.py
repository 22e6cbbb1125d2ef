"""What the launcher does for each value of the spec's `framework`. Start reading at `none`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ranklaunch.frameworks.mindspore import MindSpore
from ranklaunch.frameworks.none import Framework
from ranklaunch.frameworks.paddle import Paddle
from ranklaunch.frameworks.torch import Torch

if TYPE_CHECKING:
    from ranklaunch.spec.model import JobSpec

FRAMEWORKS = {"mindspore": MindSpore(), "torch": Torch(), "paddle": Paddle(), "none": Framework()}


def framework_of(spec: JobSpec) -> Framework:
    return FRAMEWORKS[spec.framework]
