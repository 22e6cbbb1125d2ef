"""The script that torchrun, Ray Train and ranklaunch all run: `train_torch.py MARKS_FOLDER STEPS`."""

import os
import sys
import time

import torch

if not torch.distributed.is_initialized():  # Ray Train has done it
    torch.distributed.init_process_group("gloo")
layers = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
net = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.SGD(net.parameters(), 0.01, 0.9)
inputs, labels = torch.randn(2048, 256), torch.randint(10, (2048,))

with open(f"{sys.argv[1]}/{torch.distributed.get_rank()}-{os.getpid()}", "w", buffering=1) as marks:
    for step in range(1, int(sys.argv[2]) + 1):
        loss = torch.nn.functional.cross_entropy(net(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step: {step}, loss: {loss.item()}", flush=True)
        print(time.time(), file=marks)
