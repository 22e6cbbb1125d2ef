"""A job without a framework, run by the real command on its private Ray."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path

LAUNCH = str(Path(sys.executable).with_name("launch"))


def users_environment() -> dict[str, str]:
    """It names no cluster. Python may keep bytecode for our code, as pip has done for Ray's."""
    unwanted = ("RAY_", "LAUNCH_", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}


def run_plain_job(folder: Path, argv: list[str], ranks: int) -> Path:
    """Returns the run folder. The job must succeed."""
    folder.mkdir(exist_ok=True)
    spec = {"run": argv, "framework": "none", "resources": {"device": "cpu", "ranks_per_node": ranks}}
    (folder / "job.yaml").write_text(json.dumps(spec))
    command = [LAUNCH, "job.yaml", "--run-dir", "run"]
    done = subprocess.run(command, cwd=folder, env=users_environment(), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the job exited with code {done.returncode}:\n{done.stderr[-3000:]}")
    return folder / "run"
