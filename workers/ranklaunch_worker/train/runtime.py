"""How MindSpore runs the net: compiled or not, in which precision, and what it records about itself."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import nn

from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.params import TrainParams
from ranklaunch_worker.train.tensors import on_cpu

_CALL_DEPTH = 10_000  # ResNeXt-101 nests deeper than MindSpore's default allows
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm, nn.LayerNorm)


def configure(params: TrainParams) -> None:
    """Before the recipe is built, so that MindSpore's own initialisers follow the seed too."""
    seed = params.seed % (2**31 - 1) + 1  # to MindSpore, 0 means a random one
    ms.set_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    ms.set_recursion_limit(_CALL_DEPTH)
    if params.data_sink and on_cpu():
        raise UsageError("params.data_sink needs an Ascend card or a GPU: on CPU, set it to false")
    if params.graph_kernel and on_cpu():  # where the jit level alone does not turn it on
        if importlib.util.find_spec("decorator") is None:
            raise UsageError("params.graph_kernel on CPU needs a package: run `pip install decorator`")
        ms.set_context(enable_graph_kernel=True)
    if params.save_graphs:
        ms.set_context(save_graphs=True, save_graphs_path=str(_output_folder("graphs")))


def in_mode(function: Callable[..., Any], params: TrainParams, name: str) -> Callable[..., Any]:
    """Compile `function` if the mode asks for it."""
    if params.mode != "graph":
        return function

    def call(*arguments: Any) -> Any:  # `jit` takes neither a cell nor a bound method
        return function(*arguments)

    call.__name__ = re.sub(r"\W", "_", name, flags=re.ASCII)  # with equal names, it warns of compiling twice
    compiled: Callable[..., Any] = ms.jit(call, jit_level="O1" if params.graph_kernel else "O0")
    return compiled


def mix_precision(net: nn.Cell, level: str) -> None:
    """In place, so that the recipe's methods see it. The weights and the net's outputs stay float32."""
    if level == "O0":
        return
    net.to_float(ms.float16)
    for _, cell in net.cells_and_names():
        if level == "O2" and isinstance(cell, _NORMS):
            cell.to_float(ms.float32)
    net.register_forward_hook(_to_float32)


def _to_float32(cell: nn.Cell, inputs: Any, output: Any) -> Any:
    if isinstance(output, (tuple, list)):
        return tuple([part.astype(ms.float32) for part in output])
    return output.astype(ms.float32)


class ProfilerWindow:
    def __init__(self, params: TrainParams) -> None:
        self.steps = range(params.profile[0], params.profile[1] + 1) if params.profile else range(0)
        self._profiler: Any = None

    @contextlib.contextmanager
    def around(self, step: int) -> Iterator[None]:
        if step in self.steps and self._profiler is None:
            self._profiler = ms.profiler.profile(
                start_profile=False,
                on_trace_ready=ms.profiler.tensorboard_trace_handler(str(_output_folder("profile"))),
            )
            self._profiler.start()
        yield
        if step + 1 not in self.steps:
            self.close()

    def close(self) -> None:
        if self._profiler is not None:
            self._profiler.stop()
            self._profiler = None


def _output_folder(name: str) -> Path:
    folder = Path(os.environ.get("LAUNCH_OUTPUT_DIR") or "outputs").resolve() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
