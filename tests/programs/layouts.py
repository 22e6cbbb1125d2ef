"""Two ranks write a trainer's layout, and show what they get back. Rank 1 is slow, and dies in save 3."""

import json
import os
import sys
import time
from pathlib import Path

layout, root, rank = sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK_ID"])
SHARDS = {
    "megatron": "iter_{step:07}/mp_rank_0{rank}/model_optim_rng.pt",
    "deepspeed": "global_step{step}/zero_pp_rank_{rank}_optim_states.pt",
    "mindformers": "rank_{rank}/llm_rank_{rank}-{round}_2.safetensors",
    "own": "save-{step}/part{rank}",
    "unmarked": "checkpoint-{step}/part{rank}",
}


def shard(step, rank):
    return root / SHARDS[layout].format(step=step, rank=rank, round=step // 2)


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


if sys.argv[3:]:
    found = Path(sys.argv[3])
    texts = {str(path.relative_to(found)): path.read_text() for path in found.rglob("*") if path.is_file()}
    sys.exit(print(json.dumps({"folder": str(found), "step": sys.argv[4], "files": texts})))
for step in (10, 20, 30):
    print(f"step: {step}, loss: 1")
    time.sleep(0.3 + 0.7 * rank)  # long enough for the quick rank's shard to look finished
    shard(step, rank).parent.mkdir(parents=True, exist_ok=True)
    shard(step, rank).write_text("half" if layout != "unmarked" or step == 30 else "whole")
    time.sleep(0.7 * rank * (layout != "unmarked"))  # closed, yet unfinished
    if (rank, step) == (1, 30):
        os.kill(os.getpid(), 9)
    shard(step, rank).write_text("whole")
    if layout == "mindformers":
        meta = {"last_epoch": step // 2, "last_step": 2, "last_ckpt_file": shard(step, rank).name}
        shard(step, rank).with_name("meta.json").write_text(json.dumps(meta))
    Path(f"barrier-{step}-{rank}").touch()
    wait_for(Path(f"barrier-{step}-{1 - rank}"))
    marks = {
        "megatron": ("latest_checkpointed_iteration.txt", str(step)),
        "deepspeed": ("latest", f"global_step{step}"),
        "own": (f"save-{step}/COMPLETE", ""),
    }
    if rank == 0 and layout in marks:
        (root / marks[layout][0]).write_text(marks[layout][1])
    time.sleep(1.2 * (layout == "mindformers"))  # its meta.json names only the last save
