"""A `Model.train` script for `goodput.py`: `train_model.py WAIT_SECONDS SECONDS_BETWEEN_SAVES`.

With 0 for the second, it neither saves nor resumes. It knows of no launcher.
"""

import os
import sys
import time
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore.communication import get_rank, init

wait, between_saves = map(float, sys.argv[1:])
ms.set_context(mode=ms.GRAPH_MODE)
ms.set_device("CPU")
init()
ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
ms.set_seed(1)
generator = np.random.default_rng(get_rank())
batches = (
    generator.normal(size=(50, 256, 128)).astype(np.float32),
    generator.integers(10, size=(50, 256), dtype=np.int32),
)
data = ms.dataset.NumpySlicesDataset(batches, ["x", "y"], shuffle=True)
net = nn.SequentialCell(nn.Dense(128, 512), nn.ReLU(), nn.Dense(512, 512), nn.ReLU(), nn.Dense(512, 10))
optimizer = nn.Adam(net.trainable_params(), 1e-4)
if os.path.exists("saved.ckpt"):
    ms.load_param_into_net(optimizer, ms.load_checkpoint("saved.ckpt"))


class Marks(ms.train.Callback):  # type: ignore[misc]
    def on_train_begin(self, _: Any) -> None:
        self.times = open(f"marks/{get_rank()}-{os.getpid()}", "w", buffering=1)  # noqa: SIM115
        self.progress = open(f"progress-{get_rank()}", "a", buffering=1)  # noqa: SIM115
        self.saved_at = time.time()

    def on_train_step_end(self, _: Any) -> None:
        time.sleep(wait)
        now = time.time()
        print(now, file=self.times)
        print(now, int(optimizer.global_step.asnumpy()[0]), file=self.progress)
        if between_saves and get_rank() == 0 and now - self.saved_at >= between_saves:
            ms.save_checkpoint(optimizer, "saved.ckpt")
            self.saved_at = now


model = ms.train.Model(net, nn.CrossEntropyLoss(), optimizer)
model.train(100_000, data, callbacks=[ms.train.LossMonitor(), Marks()])
