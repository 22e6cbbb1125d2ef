"""Reports metrics and images under the name that it is given, and crashes once."""

import math
import os
import sys
import time
from pathlib import Path

import numpy as np

import ranklaunch_worker as job

name, rank = sys.argv[1], int(os.environ["RANK_ID"])
start = int((folder / "step").read_text()) if (folder := job.latest_checkpoint()) else 0
is_first_attempt = os.environ["LAUNCH_ATTEMPT"] == "1"
print(f"{name} from step {start}")
for step in range(start + 1, 16 if is_first_attempt else 31):
    odd = {22: math.nan, 24: math.inf, 26: 1e300}.get(step, step)
    job.report(step, loss=(1 + rank + is_first_attempt) / step, **{name: odd})
    if step % 10 == 0 and rank == 0:
        job.report_image(step, name, np.full((4, 6), step, np.uint8))
        with job.checkpoint(step) as folder:
            (folder / "step").write_text(str(step))
if is_first_attempt:
    while not Path("run/checkpoints/10").exists():  # so that there is something to go on from
        time.sleep(0.05)
    if rank == 1:
        raise RuntimeError("a crash on purpose")
    time.sleep(1000)
