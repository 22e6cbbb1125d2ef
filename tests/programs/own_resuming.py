"""`own_resuming.py MISTAKE [CHECKPOINT]`: a loop that resumes by itself, with one mistake or `none`."""

import os
import sys

import mindspore as ms
import numpy as np
from mindspore import nn

mistake, checkpoint = (*sys.argv[1:], "")[:2]
ms.set_device("CPU")
if mistake != "unseeded":
    ms.set_seed(1)
net = nn.SequentialCell(nn.Dense(4, 8), nn.ReLU(), nn.Dense(8, 1))
optimizer = nn.Adam(net.trainable_params(), 0.03)
train_step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer)
done = 0
if checkpoint:
    saved = ms.load_checkpoint(checkpoint)
    done = int(saved.pop("step").asnumpy())
    if mistake != "weights":
        ms.load_param_into_net(net if mistake == "optimizer" else optimizer, saved)

os.makedirs("ckpt", exist_ok=True)
for count, step in enumerate(range(done + 1, 1001), 1):
    x = np.random.default_rng(count if mistake == "data" else step).normal(size=(16, 4)).astype(np.float32)
    loss = train_step(ms.Tensor(x), ms.Tensor(x.sum(axis=1, keepdims=True)))
    print(f"step {step} | loss {loss.asnumpy():.4f}")
    if step % 10 == 0:
        ms.save_checkpoint(optimizer, f"ckpt/net-{step}.ckpt", append_dict={"step": step})
