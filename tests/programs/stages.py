"""`stages.py graph|pynative RESULT [STEP]...`: several trainings in one unchanged script, on one rank.

Its attempt N dies in the Nth of those steps.
"""

import json
import os
import random
import signal
import sys
import time

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore.dataset import vision
from mindspore.train import CheckpointConfig, LossMonitor, Model, ModelCheckpoint, TimeMonitor

mode, result, *deaths = sys.argv[1:]
ms.set_context(mode=ms.GRAPH_MODE if mode == "graph" else ms.PYNATIVE_MODE)
ms.set_device("CPU")
ms.set_seed(1)
images = np.random.default_rng(0).integers(255, size=(20, 6, 6, 1), dtype=np.uint8)
noise = random.Random(1)
labels = (images.mean(axis=(1, 2, 3)) > 127).astype(np.int32)


class Noisy:
    def __init__(self):
        self.own = np.random.default_rng(1)

    def __len__(self):
        return len(images)

    def __getitem__(self, index):
        return images[index] ^ np.uint8(
            np.random.randint(8) + self.own.integers(8) + noise.randint(0, 8)
        ), labels[index]


def data():
    rows = ms.dataset.GeneratorDataset(Noisy(), ["x", "y"], shuffle=True)
    return rows.map([vision.RandomCrop(4), vision.Rescale(1 / 255, 0)], "x").batch(4)


class Scaled(nn.TrainOneStepWithLossScaleCell):
    """MindSpore's own check for an overflow needs a card."""

    def start_overflow_check(self, _, scale):
        return None, scale

    def get_overflow_status(self, _, gradients):
        return ms.ops.isinf(gradients[0]).any()


class Own(ms.train.Callback):
    """It halves the rate as each epoch begins, and keeps a history that the script shares."""

    def __init__(self, history):
        self.history, self.steps = history, 0

    def on_train_epoch_begin(self, context):
        rate = optimizer.learning_rate
        ms.ops.assign(rate, rate / 2)

    def on_train_step_end(self, context):
        state, self.steps = context.original_args(), self.steps + 1
        self.history.append([state.cur_epoch_num, state.epoch_num, state.cur_step_num])
        if deaths[int(os.environ.get("LAUNCH_ATTEMPT", 1)) - 1 :][:1] == [str(self.steps)]:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)


body = nn.SequentialCell(nn.Flatten(), nn.Dense(16, 8), nn.BatchNorm1d(8), nn.ReLU())
pretrained = {one.name: ms.Parameter(one.asnumpy() + 0.1, one.name) for one in body.trainable_params()}
ms.load_param_into_net(body, pretrained)
loss, history, scores = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean"), [], []
own = Own(history)
held_out = ms.dataset.NumpySlicesDataset((np.float32(images[:, :4, :4] / 255), labels), shuffle=False)
held_out = held_out.batch(4)
os.makedirs(result, exist_ok=True)

first = nn.SequentialCell(body, nn.Dense(8, 2))
optimizer = nn.Adam(first.trainable_params(), 0.1)
model, rows = Model(first, loss, optimizer, metrics={"loss"}), data()
for epoch in range(3):  # steps 1 to 15
    model.train(1, rows, callbacks=[own], dataset_sink_mode=True)
    scores.append(float(model.eval(held_out)["loss"]))
    ms.save_checkpoint(first, f"{result}/first-{epoch}.ckpt")

second = nn.SequentialCell(body, nn.Dense(8, 3))
optimizer = nn.Momentum(second.trainable_params(), 0.1, 0.9)
scale = nn.DynamicLossScaleUpdateCell(16, 2, 3)
scaled = Scaled(nn.WithLossCell(second, loss), optimizer, scale)
model = Model(scaled, eval_network=nn.WithEvalCell(second, loss), eval_indexes=[0, 1, 2], metrics={"loss"})
best = ms.train.EarlyStopping("loss", min_delta=9, patience=3, mode="min", restore_best_weights=True)
files = ModelCheckpoint("second", result, CheckpointConfig(save_checkpoint_steps=4, keep_checkpoint_max=99))
model.fit(4, data(), held_out, callbacks=[LossMonitor(3), TimeMonitor(), files, own, best])  # to step 35

ms.save_checkpoint(first, f"{result}/first-at-the-end.ckpt")
with open(f"{result}/notes.json", "w") as file:
    json.dump([history, scores, float(scaled.scale_sense.asnumpy()), np.random.rand()], file)
