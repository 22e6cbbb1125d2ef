"""How every benchmark calls `launch`, and the environment that its processes get."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

BIN = Path(sys.executable).parent
LAUNCH = str(BIN / "launch")
# For both sides of a comparison that runs convolutions.
EQUAL_KERNELS = {"ONEDNN_MAX_CPU_ISA": "AVX2", "OMP_NUM_THREADS": "1"}


def clean_environment() -> dict[str, str]:
    """Ours, but it names no cluster and no run, and lets Python keep bytecode as an installation has it."""
    unwanted = ("RAY_", "LAUNCH_", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}


def write_cpu_job(folder: Path, ranks: int, fields: Mapping[str, Any]) -> list[str]:
    """Returns the command that runs it from that folder."""
    spec = {**fields, "resources": {"device": "cpu", "ranks_per_node": ranks}}
    (folder / "job.yaml").write_text(json.dumps(spec))
    return [LAUNCH, "job.yaml"]
