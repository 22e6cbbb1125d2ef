"""The mean step of train.py on two ranks, which prints a loss at each, once it has settled."""

from __future__ import annotations

import time
from contextlib import AbstractContextManager
from pathlib import Path

from benchmarks.launchers import FOREVER, Trial, under_launch, under_msrun
from benchmarks.rows import Row, alternate

_SETTLING_STEPS = 20
_SECONDS = 10


def measure(folder: Path, rounds: int) -> list[Row]:
    ours, msrun = alternate(
        rounds,
        lambda: _step_milliseconds(under_launch(folder, 2, FOREVER)),
        lambda: _step_milliseconds(under_msrun(folder, 2, FOREVER)),
    )
    return [Row("steady step, with logs and metrics streaming", "ms", ours, "msrun", msrun, at_most=1.02)]


def _step_milliseconds(start: AbstractContextManager[Trial]) -> float:
    with start as trial:
        trial.step_times(_SETTLING_STEPS)
        time.sleep(_SECONDS)
        times = trial.step_times(_SETTLING_STEPS)[0][_SETTLING_STEPS:]
    return 1000 * (times[-1] - times[0]) / (len(times) - 1)
