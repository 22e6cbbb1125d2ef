"""DDP that saves with torch.distributed.checkpoint, and resumes from its newest folder by itself."""

import os
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
rank = int(os.environ["RANK"])
net = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
)
optimizer = torch.optim.AdamW(net.parameters())


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(net, optimizer), strict=True))


first = max((int(folder.name.removeprefix("step-")) for folder in Path("out").glob("*")), default=0)
if first:
    dcp.load(saved := state(), checkpoint_id=f"out/step-{first}")
    set_state_dict(net, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
for step in range(first + 1, 81):
    time.sleep(0.05)
    batch = torch.randn(8, 256, generator=torch.Generator().manual_seed(2 * step + rank))
    loss = (net(batch) - batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} | loss {loss.item():.4f}")
    if step % 20 == 0:
        dcp.save(state(), checkpoint_id=f"out/step-{step}")
if rank == 0:
    Path("weights.bin").write_bytes(b"".join(one.detach().numpy().tobytes() for one in net.parameters()))
time.sleep(0.5)  # gloo's threads abort if Python shuts down before they have freed the last tensors
torch.distributed.destroy_process_group()
