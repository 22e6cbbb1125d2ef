"""The Python API, with real runs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from harness import PATIENCE, PROGRAMS


def test_a_notebook_sweeps_interrupts_and_resumes(project):
    shutil.copy(PROGRAMS / "stepper.py", project.folder)
    command = [sys.executable, PROGRAMS / "notebook.py"]
    done = subprocess.run(
        command, cwd=project.folder, env=project.env, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["sweep"] == [
        [
            [f"params.steps={n}"],
            {str(step): 1 / step for step in range(1, n + 1)},
            str(n),
            f"left at step {n}",
        ]
        for n in (5, 10)
    ]
    assert found["listed"] and found["untouched"]
    assert Path(found["report"]).read_text().lower().startswith("<!doctype html")
    stopped, resumed = found["interrupted"], found["resumed"]
    assert (stopped["state"], stopped["checkpoints"][-1]["step"]) == ("stopped", stopped["step"])
    assert (resumed["state"], resumed["attempts"], resumed["step"]) == ("succeeded", 2, stopped["step"] + 5)
