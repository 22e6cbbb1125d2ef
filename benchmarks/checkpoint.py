"""How long a checkpoint of 204 MB holds up training: ResNet-50 with 1000 classes, and its momentum.

One process runs the real trainer. A sample of ours is the pause for the snapshot, plus
whatever the steps that run beside the write take longer than the median of the plain steps around them. The
baseline is `save_checkpoint` of the same tensors, then fsync. The two alternate, after a first turn each that
is not counted. It runs twice: with the training bound to one core and the writer to another, as an
accelerator's host has cores to spare; and unbound, where the writer's CPU time comes out of the training's.
"""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.invocation import EQUAL_KERNELS, clean_environment
from benchmarks.rows import Row

_BASELINE = "`save_checkpoint` with fsync"


def measure(folder: Path, rounds: int) -> list[Row]:
    spare, busy = (_samples(folder / cores, rounds, cores) for cores in ("one", "all"))
    stalled = "training stalled by a 200 MB checkpoint (recipe), with a core to spare"
    return [
        Row(stalled, "s", spare["stalls"], _BASELINE, spare["stock"], at_most=0.25),
        Row("the same, training on every core", "s", busy["stalls"], _BASELINE, busy["stock"], at_most=0.25),
        Row("of that, the pause for the snapshot", "s", busy["pauses"], _BASELINE, busy["stock"]),
        Row("replica check: hashing 102 MB of weights once", "s", busy["digests"]),
    ]


def _samples(folder: Path, rounds: int, cores: str) -> dict[str, list[float]]:
    folder.mkdir()
    environment = clean_environment() | EQUAL_KERNELS
    environment["PYTHONPATH"] = str(Path(__file__).parents[1])
    results = folder / "samples.json"
    command = [sys.executable, "-m", "benchmarks.checkpoint_rank", str(rounds), cores, str(results)]
    subprocess.run(command, cwd=folder, env=environment, stdout=sys.stderr, check=True)
    found: dict[str, list[float]] = json.loads(results.read_text())
    return found
