"""Rank 1 of two gets SIGKILL in mid-training: the time until the launcher has left, or training goes on."""

from __future__ import annotations

import time
from pathlib import Path

from benchmarks.launchers import FOREVER, Trial, under_launch, under_msrun
from benchmarks.rows import Row, alternate


def measure(folder: Path, rounds: int) -> list[Row]:
    ours, msrun = alternate(rounds, lambda: _with_launch(folder), lambda: _with_msrun(folder))
    (exits, restarts), (msrun_exits, msrun_restarts) = zip(*ours, strict=True), zip(*msrun, strict=True)
    return [
        Row("rank killed, to launcher exit", "s", exits, "msrun", msrun_exits, at_most=0.1),
        Row(
            "rank killed, to first step of the next attempt",
            "s",
            restarts,
            "msrun in a retry loop",
            msrun_restarts,
            at_most=0.25,
        ),
    ]


def _with_launch(folder: Path) -> tuple[float, float]:
    with under_launch(folder, 2, FOREVER) as trial:
        killed = _strike(trial)
        trial.process.wait()
        to_exit = time.time() - killed
    with under_launch(folder, 2, FOREVER, attempts=2) as trial:
        killed = _strike(trial)
        return to_exit, trial.first_step(attempt=2) - killed


def _with_msrun(folder: Path) -> tuple[float, float]:
    with under_msrun(folder, 2, FOREVER, attempts=2) as trial:
        killed = _strike(trial)
        to_restart = trial.first_step(attempt=2) - killed
        return float((trial.folder / "exited").read_text()) - killed, to_restart


def _strike(trial: Trial) -> float:
    trial.step_times(10)
    return trial.kill_rank(1)
