"""What `launch doctor` runs in the ranks' Python: `describe FRAMEWORK DEVICE`, or `all-reduce`."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

from ranklaunch_worker.train.devices import DEVICES, device_for


def describe(framework: str, device: str) -> dict[str, Any]:
    facts: dict[str, Any] = {"python": platform.python_version()}
    if framework != "none":
        facts["framework"] = _framework(framework, device)
    if framework == "mindspore" and device != "cpu":
        name, find = ("CANN", _cann) if device == "ascend" else ("CUDA", _cuda)
        facts["toolkit"] = {"name": name, "found": find()}
    return facts


def all_reduce() -> None:
    import mindspore
    import numpy
    from mindspore import communication

    device = device_for(os.environ)
    mindspore.set_device(device.target)
    communication.init(device.backend)
    rank, size = communication.get_rank(), communication.get_group_size()
    total = mindspore.ops.AllReduce()(mindspore.Tensor(numpy.full(1024, rank + 1, numpy.float32))).asnumpy()
    expected = sum(range(int(os.environ["RANK_SIZE"]) + 1))
    if not (total == expected).all():
        raise RuntimeError(f"the sum over {size} rank(s) is {total[0]}, not {expected}")


def _framework(module_name: str, device: str) -> dict[str, str]:
    facts = {
        "name": {"mindspore": "MindSpore", "paddle": "Paddle"}[module_name],
        "version": "",
        "problem": "",
    }
    try:
        module = importlib.import_module(module_name)
        facts["version"] = module.__version__
        if module_name == "mindspore":
            module.set_device(DEVICES[device].target)
    except Exception as error:  # a broken installation may raise anything
        facts["problem"] = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return facts


def _cann() -> str | None:
    home = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    if not home or not os.path.isdir(home):
        return None
    for file in Path(home).glob("*/version.info"):
        with contextlib.suppress(OSError):
            if version := re.search(r"^Version=(\S+)", file.read_text(errors="replace"), re.M):
                return f"{version[1]} in {home}"
    return f"in {home}"


def _cuda() -> str | None:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcudart.so.11.0").cudaRuntimeGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


if __name__ == "__main__":
    if sys.argv[1] == "describe":
        print("\n" + json.dumps(describe(*sys.argv[2:])))
    else:
        all_reduce()
