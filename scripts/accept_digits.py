"""What scripts/accept trains. It needs no more than MindSpore 2.0, so it runs in a vendor's environment."""

import os

import mindspore as ms
import numpy as np
from mindspore import communication, nn

TARGETS = {"cpu": "CPU", "gpu": "GPU", "ascend": "Ascend"}
HELD_OUT = 360

ms.set_context(mode=ms.GRAPH_MODE, device_target=TARGETS[os.environ["LAUNCH_DEVICE"]], deterministic="ON")
communication.init()
rank, size = int(os.environ["RANK_ID"]), communication.get_group_size()  # 2.0 may give another get_rank()
ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
ms.set_seed(1)
ms.dataset.config.set_seed(1)

images, labels = np.load("digits.npz").values()
training = images[HELD_OUT:], labels[HELD_OUT:]
data = ms.dataset.NumpySlicesDataset(training, ["x", "y"], shuffle=True, num_shards=size, shard_id=rank)
data = data.batch(max(1, 64 // size), drop_remainder=True)
net = nn.SequentialCell(nn.Dense(64, 64), nn.ReLU(), nn.Dense(64, 10))
loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
model = ms.train.Model(net, loss, nn.Adam(net.trainable_params(), 0.01))
model.train(8, data, callbacks=[ms.train.LossMonitor()], dataset_sink_mode=False)

guesses = net(ms.Tensor(images[:HELD_OUT])).asnumpy().argmax(axis=1)
print(f"right: {(guesses == labels[:HELD_OUT]).mean()}")
