"""`sunk.py SINK_SIZE [STEP]`: MindSpore's own sink loop, with a stand-in for the card that reads the data.

Its first attempt dies after that step.
"""

import os
import sys
import time

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore.dataset import vision

sink_size, *death = map(int, sys.argv[1:])
ms.set_context(mode=ms.GRAPH_MODE)
ms.set_device("CPU")
ms.set_seed(1)
images = np.random.default_rng(0).integers(255, size=(24, 6, 6, 1), dtype=np.uint8)
data = ms.dataset.NumpySlicesDataset((images, np.arange(24, dtype=np.int32) % 2), ["x", "y"], shuffle=True)
data = data.map([vision.RandomCrop(4), vision.Rescale(1 / 255, 0)], "x").batch(4)
net = nn.SequentialCell(nn.Flatten(), nn.Dense(16, 2))


class Card:
    continue_send = stop_send = release = lambda self: None

    def __init__(self, size, epochs):
        self.size, rows = size, data.create_tuple_iterator(num_epochs=epochs)
        self.batches = (batch for _ in range(epochs) for batch in rows)

    def __iter__(self):
        return iter([()])

    def sink_size(self):
        return self.size


class OnTheCard(ms.train.Model):
    def _train_process(self, epoch, dataset, callbacks, params, initial_epoch, valid_infos):
        self._train_dataset_sink_process(
            epoch, dataset, callbacks, params, params.batch_num, initial_epoch, valid_infos
        )

    def _exec_preprocess(self, sink_size, epoch_num, dataset_helper, **_):
        card = dataset_helper or Card(sink_size, epoch_num)
        self._backbone_is_train = True
        return card, lambda: [self.train_network(*next(card.batches)) for _ in range(sink_size)][-1]


class Death(ms.train.Callback):
    def on_train_step_end(self, context):
        if [context.original_args().cur_step_num] == death and os.environ["LAUNCH_ATTEMPT"] == "1":
            time.sleep(0.5)
            os._exit(1)


true_context = ms.get_context
ms.get_context = lambda name: "Ascend" if name == "device_target" else true_context(name)
model = OnTheCard(net, nn.CrossEntropyLoss(), nn.Adam(net.trainable_params(), 0.1))
model.train(6, data, [ms.train.LossMonitor(), Death()], dataset_sink_mode=True, sink_size=sink_size)
print([weight.asnumpy().tolist() for weight in net.trainable_params()])
