"""A script with all that makes resuming hard, and no code for it. It is the same under msrun.

Its data is shuffled and augmented, and it has BatchNorm, Adam and a schedule. Each rank ends by writing all
of its parameters into a file.
"""

import argparse
import os
import time

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore.communication import get_group_size, get_rank, init
from mindspore.dataset import vision
from mindspore.train import LossMonitor, Model

EPOCH = 10  # steps

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--width", type=int, default=16)
parser.add_argument("--pause", type=float, default=0, help="seconds in each step")
parser.add_argument("--weights", default="weights")
parser.add_argument(
    "--poison", default="", help="once this file is there, rank 1 removes it and spoils a weight"
)
parser.add_argument("--loop", action="store_true", help="job.steps in place of Model.train")
args = parser.parse_args()

ms.set_context(mode=ms.GRAPH_MODE)
ms.set_device("CPU")
init()
rank, size = get_rank(), get_group_size()
ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
ms.set_seed(1)

images = np.random.default_rng(0).integers(255, size=(8 * EPOCH * size, 10, 10, 1), dtype=np.uint8)
labels = (images.mean(axis=(1, 2, 3)) > 127).astype(np.int32)
data = ms.dataset.NumpySlicesDataset(
    (images, labels), ["x", "y"], shuffle=True, num_shards=size, shard_id=rank
)
data = data.map([vision.RandomCrop(8), vision.RandomHorizontalFlip(), vision.Rescale(1 / 255, 0)], "x").batch(
    8
)
width = args.width
net = nn.SequentialCell(
    nn.Flatten(),
    nn.Dense(64, width),
    nn.BatchNorm1d(width),
    nn.ReLU(),
    nn.Dense(width, width),
    nn.Dense(width, 2),
)
optimizer = nn.Adam(net.trainable_params(), nn.ExponentialDecayLR(0.003, 0.9, EPOCH))
loss_of = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")


def after_a_step():
    time.sleep(args.pause)
    if rank == 1 and os.path.exists(args.poison):
        os.remove(args.poison)
        ms.ops.assign(net[-1].bias, net[-1].bias * float("nan"))


class AfterAStep(ms.train.Callback):
    def on_train_step_end(self, _):
        after_a_step()


if args.loop:
    import ranklaunch_worker as job

    train_step = nn.TrainOneStepCell(nn.WithLossCell(net, loss_of), optimizer).set_train()
    for step, batch in job.steps(data, epochs=args.epochs, state=[net, optimizer]):
        print(f"step {step} | loss {train_step(*batch).asnumpy():.8f}")
        after_a_step()
else:
    Model(net, loss_of, optimizer).train(args.epochs, data, callbacks=[LossMonitor(), AfterAStep()])

os.makedirs(args.weights, exist_ok=True)
with open(f"{args.weights}/{rank}.bin", "wb") as file:
    for parameter in (*net.get_parameters(), *optimizer.get_parameters()):
        file.write(parameter.asnumpy().tobytes())
