"""`torch_loop.py WORKERS [STEP]...`: DDP through `job.steps`. Its attempt N dies in the Nth step."""

import copy
import os
import random
import signal
import sys
import time
import types

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import ranklaunch_worker as job

workers, *deaths = sys.argv[1:]
distributed.init_process_group("gloo")
rank = distributed.get_rank()
torch.manual_seed(1)
random.seed(rank)
rows = torch.randn(48, 8)


class Noisy(Dataset):
    def __len__(self):
        return len(rows)

    def __getitem__(self, index):
        return rows[index] + torch.randn(8) / 10 + random.random(), int(rows[index, 0] > 0)


sampler = {"sampler": DistributedSampler(Noisy())} if int(workers) else {"shuffle": True}
loader = DataLoader(Noisy(), 4 if int(workers) else 8, num_workers=int(workers), **sampler)
net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 2))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
schedule, tally = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7), {"loss": 0.0}
average = types.SimpleNamespace(net=copy.deepcopy(net))

for step, (x, y) in job.steps(loader, epochs=4, state=[model, optimizer, schedule, tally, average]):
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    if step % 2 == 0:
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    average.net[0].weight.data.lerp_(net[0].weight.data, 0.1)
    tally["loss"] += loss.item()
    print(f"step {step} | loss {loss.item():.8f}")
    if rank == 1 and deaths[int(os.environ.get("LAUNCH_ATTEMPT", 1)) - 1 :][:1] == [str(step)]:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

with open(os.path.join(os.environ.get("LAUNCH_OUTPUT_DIR", ""), f"end-{rank}.txt"), "w") as file:
    print(
        tally, average.net[0].weight.tolist(), [one.tolist() for one in net.state_dict().values()], file=file
    )
distributed.destroy_process_group()
time.sleep(0.5)  # under torchrun, gloo may abort a process that leaves at once
