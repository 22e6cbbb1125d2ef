"""The script that msrun and ranklaunch both run. It knows of neither: `train.py MARKS_FOLDER STEPS`."""

import os
import sys
import time

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore.communication import get_rank, init

ms.set_device("CPU")
init()
ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
ms.set_seed(1)
net = nn.SequentialCell(nn.Dense(256, 256), nn.ReLU(), nn.Dense(256, 10))
optimizer = nn.Momentum(net.trainable_params(), 0.01, 0.9)
train_step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.CrossEntropyLoss()), optimizer)
generator = np.random.default_rng(get_rank())
inputs = ms.Tensor(generator.normal(size=(2048, 256)), ms.float32)
labels = ms.Tensor(generator.integers(10, size=2048), ms.int32)

with open(f"{sys.argv[1]}/{get_rank()}-{os.getpid()}", "w", buffering=1) as marks:
    for step in range(1, int(sys.argv[2]) + 1):
        print(f"epoch: 1 step: {step}, loss is {train_step(inputs, labels).asnumpy()}", flush=True)
        print(time.time(), file=marks)
