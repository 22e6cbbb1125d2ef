"""A checkpoint of 5,000 files of 4 KiB, against `cp -r` and `sync`.

One rank of a real job takes both samples in turn, each with fresh files that are already on the disk. Ours
runs from the end of `job.checkpoint`'s block until the checkpoint is whole in the run folder.
"""

from __future__ import annotations

import json
from pathlib import Path

from benchmarks.plain_job import run_plain_job
from benchmarks.rows import Row

_SCRIPT = """
import json, os, pathlib, subprocess, sys, time
import ranklaunch_worker as job

def fill(folder):
    folder.mkdir(exist_ok=True)
    for number in range(5000):
        (folder / f"part-{number}.bin").write_bytes(os.urandom(4096))
    time.sleep(1)  # the driver prunes the one before
    os.sync()
    return time.perf_counter()

ours, copies = [], []
for step in range(1, int(sys.argv[1]) + 1):
    with job.checkpoint(step) as folder:
        began = fill(folder)
    while not os.path.exists(f"run/checkpoints/{step}"):
        time.sleep(0.01)
    ours.append(time.perf_counter() - began)
    began = fill(pathlib.Path(f"plain-{step}"))
    subprocess.run(f"cp -r plain-{step} copy-{step} && sync", shell=True, check=True)
    copies.append(time.perf_counter() - began)
pathlib.Path("seconds.json").write_text(json.dumps([ours, copies]))
"""


def measure(folder: Path, rounds: int) -> list[Row]:
    run_plain_job(folder, ["python", "-c", _SCRIPT, str(rounds)], ranks=1)
    ours, copies = json.loads((folder / "seconds.json").read_text())
    return [Row("collecting a checkpoint of 5,000 files", "s", ours, "`cp -r` and `sync`", copies, at_most=5)]
