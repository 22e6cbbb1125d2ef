"""A training loop without a framework: it counts, saves, resumes and stops as it is told."""

import argparse
import json
import os
import time

import ranklaunch_worker as job

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=10**9)
parser.add_argument("--every", type=int, default=5)
parser.add_argument("--crash-at", type=int, help="on the last rank, in the first attempt")
parser.add_argument("--scores", type=json.loads, default={})
parser.add_argument("--bytes", type=int, default=0)
args = parser.parse_args()

rank, size = int(os.environ["RANK_ID"]), int(os.environ["RANK_SIZE"])
step = 0
if folder := job.latest_checkpoint():
    step, writer = json.loads((folder / "state.json").read_text())
    print(f"resumed step {step} of rank {writer}")
time.sleep(0.2 * rank)  # nothing keeps these ranks in step
stopping = False
while step < args.steps and not stopping:
    step += 1
    time.sleep(0.02)
    if step == args.crash_at and rank == size - 1 and os.environ["LAUNCH_ATTEMPT"] == "1":
        raise RuntimeError("a crash on purpose")
    job.report(step, loss=1 / step)
    stopping = job.should_stop()
    if step % args.every == 0 or stopping:
        with job.checkpoint(step) as folder:
            (folder / "state.json").write_text(json.dumps([step, rank]))
            (folder / "weights.bin").write_bytes(bytes(args.bytes))
        if str(step) in args.scores:
            job.report(step, **{"val/score": float(args.scores[str(step)])})
print(f"left at step {step}")
