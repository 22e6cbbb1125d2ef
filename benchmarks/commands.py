"""The reading commands, against importing Ray.

Each sample is the wall time of a new process, from its start to its exit. The run is a real one that has
ended: two ranks, each of which printed and reported 200 steps. One round before the samples fills the caches.
"""

from __future__ import annotations

import functools
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.invocation import LAUNCH, clean_environment
from benchmarks.plain_job import run_plain_job
from benchmarks.rows import Row, alternate

_SCRIPT = "for step in range(1, 201): print(f'epoch: 1 step: {step}, loss is {1 / step}')"


def measure(folder: Path, rounds: int) -> list[Row]:
    run = str(run_plain_job(folder, ["python", "-c", _SCRIPT], ranks=2))
    commands = {
        "--help": [LAUNCH, "--help"],
        "status": [LAUNCH, "status", run],
        "logs --rank 0": [LAUNCH, "logs", run, "--rank", "0"],
    }
    argvs = [[sys.executable, "-c", "import ray"], *commands.values()]
    contenders = [functools.partial(_seconds, argv) for argv in argvs]
    alternate(1, *contenders)
    baseline, *ours = alternate(rounds, *contenders)
    return [
        Row(f"`launch {name}`", "s", samples, "`import ray`", baseline, at_most=0.7)
        for name, samples in zip(commands, ours, strict=True)
    ]


def _seconds(argv: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run(argv, env=clean_environment(), stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began
