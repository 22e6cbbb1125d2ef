"""A job without a framework, run by the real command on its private Ray."""

from __future__ import annotations

import subprocess
from pathlib import Path

from benchmarks.invocation import clean_environment, write_cpu_job


def run_plain_job(folder: Path, argv: list[str], ranks: int) -> Path:
    """Returns the run folder. The job must succeed."""
    folder.mkdir(exist_ok=True)
    command = [*write_cpu_job(folder, ranks, {"run": argv, "framework": "none"}), "--run-dir", "run"]
    done = subprocess.run(command, cwd=folder, env=clean_environment(), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the job exited with code {done.returncode}:\n{done.stderr[-3000:]}")
    return folder / "run"
