"""A script as people write them for msrun. It knows nothing of the launcher unless --callback is given."""

import argparse
import os
import sys

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore.communication import get_group_size, get_rank, init
from mindspore.train import CheckpointConfig, LossMonitor, Model, ModelCheckpoint

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--weights", default="weights")
parser.add_argument("--pretrained", default="")
parser.add_argument("--crash-in-epoch", type=int)
for flag in ("--no-reduction", "--alone", "--callback", "--save"):
    parser.add_argument(flag, action="store_true")
args = parser.parse_args()

ms.set_context(mode=ms.GRAPH_MODE)
ms.set_device("CPU")
rank, size = 0, 1
if not args.alone:
    init()
    rank, size = get_rank(), get_group_size()
    if not args.no_reduction:
        ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
ms.set_seed(1)
print("interpreter", sys.prefix)

random = np.random.default_rng(0)
inputs = random.normal(size=(80, 8)).astype(np.float32)
labels = (inputs[:, 0] > 0).astype(np.int32)
data = ms.dataset.NumpySlicesDataset(
    (inputs[rank::size], labels[rank::size]), ["x", "y"], shuffle=False
).batch(8)
net = nn.SequentialCell(nn.Dense(8, 16), nn.ReLU(), nn.Dense(16, 2))
first_epoch = 0
if args.pretrained:
    saved = ms.load_checkpoint(args.pretrained)
    first_epoch = int(saved.pop("epoch_num").asnumpy())
    ms.load_param_into_net(net, saved)
    print("loaded", os.path.basename(args.pretrained))


class Crash(ms.train.Callback):
    def on_train_step_end(self, run_context):
        if run_context.original_args().cur_epoch_num == args.crash_in_epoch and not args.pretrained:
            raise RuntimeError("a crash on purpose")


callbacks = [LossMonitor(), Crash()]
if args.save and rank == 0:
    config = CheckpointConfig(save_checkpoint_steps=data.get_dataset_size(), append_info=["epoch_num"])
    callbacks.append(ModelCheckpoint("net", "ckpt", config))
if args.callback:
    import ranklaunch_worker as job

    callbacks.append(job.Callback())
loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
model = Model(net, loss, nn.Momentum(net.trainable_params(), 0.1, 0.9))
model.train(args.epochs, data, callbacks=callbacks, initial_epoch=first_epoch)
with open(f"{args.weights}-{rank}.bin", "wb") as file:
    file.write(b"".join(weight.asnumpy().tobytes() for weight in net.trainable_params()))
