"""What MindSpore calls each kind of device, and which collective library goes with it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ranklaunch_worker.session import UsageError


@dataclass(frozen=True)
class Device:
    target: str
    backend: str

    def choose(self) -> None:
        import mindspore

        if hasattr(mindspore, "set_device"):  # since 2.5
            mindspore.set_device(self.target)
        else:  # 2.0's ranks meet only in graph mode
            mindspore.set_context(device_target=self.target, mode=mindspore.GRAPH_MODE)


DEVICES = {"cpu": Device("CPU", "mccl"), "gpu": Device("GPU", "nccl"), "ascend": Device("Ascend", "hccl")}


def device_for(environ: Mapping[str, str]) -> Device:
    name = environ.get("LAUNCH_DEVICE") or "cpu"
    if name not in DEVICES:
        raise UsageError(f"LAUNCH_DEVICE is '{name}': set it to one of {', '.join(DEVICES)}")
    return DEVICES[name]
