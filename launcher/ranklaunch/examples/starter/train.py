"""Data-parallel training: each rank learns from its own points, and all share their gradients."""

import argparse
import os

import mindspore as ms
import numpy as np
from mindspore import communication, nn

import ranklaunch_worker as job  # the launcher provides it

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--lr", type=float, default=0.1)
args = parser.parse_args()

DEVICES = {"cpu": ("CPU", "mccl"), "gpu": ("GPU", "nccl"), "ascend": ("Ascend", "hccl")}
device, backend = DEVICES[os.environ.get("LAUNCH_DEVICE", "cpu")]
ms.set_device(device)  # before MindSpore 2.5: ms.set_context(device_target=device)
communication.init(backend)
ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
rank = communication.get_rank()


def points(count: int, seed: list[int]) -> tuple[ms.Tensor, ms.Tensor]:
    """Points of a square, labelled 1 inside a circle that covers half of it. Put your own data here."""
    xy = np.random.default_rng(seed).uniform(-1, 1, (count, 2))
    return ms.Tensor(xy, ms.float32), ms.Tensor(np.hypot(*xy.T) < 0.8, ms.int32)


ms.set_seed(1)  # every rank begins with the same weights
net = nn.SequentialCell(nn.Dense(2, 32), nn.ReLU(), nn.Dense(32, 2))
optimizer = nn.Momentum(net.trainable_params(), args.lr, momentum=0.9)
cross_entropy = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
loss_and_gradients = ms.value_and_grad(lambda x, y: cross_entropy(net(x), y), None, optimizer.parameters)
mean_over_ranks = nn.DistributedGradReducer(optimizer.parameters)

# This line also saves and restores the training. The data may be a MindSpore data set, or any sequence.
for step, seed in job.steps(range(args.steps), state=[net, optimizer]):
    loss, gradients = loss_and_gradients(*points(64, seed=[seed + 1, rank]))
    optimizer(mean_over_ranks(gradients))
    job.report(step, loss=loss)

if rank == 0:
    x, y = points(1000, seed=[0])
    accuracy = (net(x).asnumpy().argmax(axis=1) == y.asnumpy()).mean()
    print(f"{accuracy:.1%} of new points are labelled right")
    job.report(args.steps, **{"val/accuracy": accuracy})
