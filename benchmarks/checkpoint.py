"""How long a checkpoint of 204 MB holds up training: ResNet-50 with 1000 classes, and its momentum.

One process runs the real trainer. A sample of ours is the pause for the snapshot, plus
whatever the steps that run beside the write take longer than the median of the plain steps around them. The
baseline is `save_checkpoint` of the same tensors, then fsync. The two alternate, after a first turn each that
is not counted.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.rows import Row

_BASELINE = "`save_checkpoint` with fsync"


def measure(folder: Path, rounds: int) -> list[Row]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LAUNCH_")}
    environment |= {"ONEDNN_MAX_CPU_ISA": "AVX2", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = str(Path(__file__).parents[1])
    results = folder / "samples.json"
    command = [sys.executable, "-m", "benchmarks.checkpoint_rank", str(rounds), str(results)]
    subprocess.run(command, cwd=folder, env=environment, stdout=sys.stderr, check=True)
    found = json.loads(results.read_text())
    stalled = "training stalled by a 200 MB checkpoint (recipe)"
    return [
        Row(stalled, "s", found["stalls"], _BASELINE, found["stock"], at_most=0.25),
        Row("of that, the pause for the snapshot", "s", found["pauses"], _BASELINE, found["stock"]),
        Row("replica check: hashing 102 MB of weights once", "s", found["digests"]),
    ]
