"""The ranks that `resnet.py` measures: the recipe as a class, and stock MindSpore as a script."""

from __future__ import annotations

import functools
import json
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import communication, nn

from ranklaunch_worker.recipes.resnet50.params import ResNet50Params
from ranklaunch_worker.recipes.resnet50.recipe import ResNet50
from ranklaunch_worker.train.data import Batch, Dataset, Loader, Sample, stack


@functools.cache
def _gate() -> socket.socket:
    link = socket.create_connection(("127.0.0.1", int(os.environ["GATE_PORT"])))
    link.sendall(os.getpid().to_bytes(4, "big"))
    return link


def wait_for_turn() -> None:
    _gate().sendall(b".")
    _gate().recv(1)


class GatedData:
    """Waits before the first sample of each batch."""

    def __init__(self, data: Dataset, batch_size: int) -> None:
        self._data, self._batch_size, self._read = data, batch_size, 0

    def __len__(self) -> int:
        return len(self._data)

    def sample(self, index: int, rng: np.random.Generator | None) -> Sample:
        if self._read % self._batch_size == 0:
            wait_for_turn()
        self._read += 1
        return self._data.sample(index, rng)


class GatedResNet50(ResNet50):
    def training_data(self) -> Dataset:
        return GatedData(super().training_data(), self.params.batch_size)


class Gate(ms.train.Callback):  # type: ignore[misc]
    def on_train_step_begin(self, run_context: Any) -> None:
        ms.runtime.synchronize()  # the last step may still be running
        wait_for_turn()


def train_stock(params: ResNet50Params) -> None:
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_device("CPU")
    communication.init()
    ms.set_auto_parallel_context(parallel_mode=ms.ParallelMode.DATA_PARALLEL, gradients_mean=True)
    recipe = ResNet50(params)
    rank, size = communication.get_rank(), communication.get_group_size()
    loader = Loader(recipe.training_data(), params.batch_size, params.seed, rank, size)

    def batches() -> Iterator[Batch]:
        for step in range(1, params.total_steps(loader.steps_per_epoch) + 1):
            yield stack([loader.sample(step, index) for index in loader.indices(step)])[::-1]

    data = ms.dataset.GeneratorDataset(list(batches()), ["image", "label"], shuffle=False)
    loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
    weights = recipe.net.trainable_params()
    optimizer = nn.Momentum(weights, params.lr, params.momentum, weight_decay=params.weight_decay)
    ms.train.Model(recipe.net, loss, optimizer).train(1, data, callbacks=[Gate()], dataset_sink_mode=False)


if __name__ == "__main__":
    train_stock(ResNet50Params.parse(json.loads(sys.argv[1])))
