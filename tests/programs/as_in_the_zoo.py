"""A script that knows only what MindSpore 2.0 has. Rank 1 is killed in the first attempt, at step 25."""

import os
import signal

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore.communication import get_group_size, get_rank, init
from mindspore.train import LossMonitor, Model

ms.set_context(mode=ms.GRAPH_MODE, device_target="CPU")
init()
rank = int(os.environ["RANK_ID"])  # get_rank() follows the order of arrival in 2.0
print("renumbered", get_rank() != rank)
ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
ms.set_seed(1)
ms.dataset.config.set_seed(1)

x = np.random.default_rng(0).normal(size=(160, 4)).astype(np.float32)
data = ms.dataset.NumpySlicesDataset(
    (x, x.sum(axis=1, keepdims=True)), ["x", "y"], shuffle=True, num_shards=get_group_size(), shard_id=rank
).batch(8)
net = nn.SequentialCell(nn.Dense(4, 8), nn.ReLU(), nn.Dense(8, 1))


class Fault(ms.train.Callback):
    def on_train_step_end(self, context):
        is_due = context.original_args().cur_step_num == 25 and os.environ.get("LAUNCH_ATTEMPT") == "1"
        if is_due and rank == 1 and not os.environ.get("UNDISTURBED"):
            os.kill(os.getpid(), signal.SIGKILL)


model = Model(net, nn.MSELoss(), nn.Adam(net.trainable_params(), 0.01))
model.train(4, data, callbacks=[LossMonitor(), Fault()], dataset_sink_mode=False)
print("weights", b"".join(weight.asnumpy().tobytes() for weight in net.get_parameters()).hex())
