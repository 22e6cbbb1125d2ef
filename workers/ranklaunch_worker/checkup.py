"""What `launch doctor` runs in the ranks' Python: `describe FRAMEWORK DEVICE`, or `all-reduce FRAMEWORK`."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import platform
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ranklaunch_worker.protocol import ALL_REDUCE_TIMED
from ranklaunch_worker.train.devices import DEVICES, device_for

_VALUES, _REPEATS = 4 << 20, 6  # 16 MiB


def describe(framework: str, device: str) -> dict[str, Any]:
    facts: dict[str, Any] = {"python": platform.python_version()}
    if framework != "none":
        facts["framework"] = _framework(framework, device)
    if framework == "mindspore" and device != "cpu":
        name, find = ("CANN", _cann) if device == "ascend" else ("CUDA", _cuda)
        facts["toolkit"] = {"name": name, "found": find()}
    return facts


def all_reduce_with_mindspore() -> None:
    import mindspore
    import numpy
    from mindspore import communication

    device = device_for(os.environ)
    device.choose()
    communication.init(device.backend)
    value, reduce = communication.get_rank() + 1, mindspore.ops.AllReduce()
    own = {count: mindspore.Tensor(numpy.full(count, value, numpy.float32)) for count in (1, _VALUES)}
    _check_and_time(lambda count: reduce(own[count]))


def all_reduce_with_torch() -> None:
    import torch

    device, backend = _torch_device(os.environ["LAUNCH_DEVICE"], int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group(backend)

    def reduce(count: int) -> Any:
        total = torch.full([count], torch.distributed.get_rank() + 1.0, device=device)
        torch.distributed.all_reduce(total)
        return total

    _check_and_time(reduce)


def _check_and_time(reduce: Callable[[int], Any]) -> None:
    """The quickest of several, since a busy machine slows some down, and a bad link all."""
    size, seconds = int(os.environ["RANK_SIZE"]), []
    for _ in range(_REPEATS):
        began, total = time.perf_counter(), reduce(_VALUES)
        first = float(total[0])  # which waits for the card
        seconds.append(time.perf_counter() - began)
    if not bool((total == (expected := sum(range(size + 1)))).all()):
        raise RuntimeError(f"the sum over {size} rank(s) is {first}, not {expected}")
    print(f"\n{ALL_REDUCE_TIMED}{min(seconds)}", flush=True)
    # Between pairs there is no exit barrier, and a rank that leaves early can hang a peer that still reads.
    float(reduce(1)[0])
    time.sleep(0.5)


def _torch_device(device: str, index: int) -> tuple[str, str]:
    """Its name and back end. It raises if this torch cannot use it."""
    if device == "cpu":
        return "cpu", "gloo"
    module, kind, backend = ("torch_npu", "npu", "hccl") if device == "ascend" else ("torch", "cuda", "nccl")
    vars(importlib.import_module(module))[kind].set_device(index)
    return f"{kind}:{index}", backend


def _framework(module_name: str, device: str) -> dict[str, str]:
    facts = {
        "name": {"mindspore": "MindSpore", "torch": "torch", "paddle": "Paddle"}[module_name],
        "version": "",
        "problem": "",
    }
    try:
        module = importlib.import_module(module_name)
        facts["version"] = module.__version__
        if module_name == "mindspore":
            DEVICES[device].choose()
        elif module_name == "torch":
            _torch_device(device, 0)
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
    elif sys.argv[2] == "torch":
        all_reduce_with_torch()
    else:
        all_reduce_with_mindspore()
