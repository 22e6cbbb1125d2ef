"""The useful steps of five minutes in which a rank is killed every 60 s, and what `every: auto` costs."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from benchmarks.launchers import Trial, under_launch_with, under_msrun_with
from benchmarks.rows import Row, alternate

_SCRIPT = "train_model.py"
_SECONDS, _BETWEEN_KILLS = 300, 60
_CARD_SECONDS = 0.08  # waited in each step, so that three runs one after another have one pace
_TURN_SECONDS, _TURNS_A_ROUND = 2, 12
_AUTO = {"checkpoints": {"every": "auto"}}


def measure(folder: Path, rounds: int) -> list[Row]:
    return [*_goodput(folder), _cost(folder, rounds)]


def _cost(folder: Path, rounds: int) -> Row:
    with _launched(folder, 0, _AUTO) as saving, _launched(folder, 0, {}) as plain:
        for trial in (saving, plain):
            trial.step_times(20)
        for process in (*saving.ranks(), *plain.ranks()):
            process.suspend()
        ours, unsaved = alternate(rounds * _TURNS_A_ROUND, partial(_turn, saving), partial(_turn, plain))
    return Row("steady step with `every: auto`", "ms", ours, "without saving", unsaved, at_most=1.03)


def _goodput(folder: Path) -> list[Row]:
    """One sample of each."""
    with _launched(folder, _CARD_SECONDS, {}) as trial:
        undisturbed = [_useful_steps(trial, kills=False)]
    with _launched(folder, _CARD_SECONDS, _AUTO) as trial:
        ours = [_useful_steps(trial, kills=True)]
    with under_msrun_with(folder, 2, _SCRIPT, f"{_CARD_SECONDS} 30", attempts=20) as trial:
        msrun = [_useful_steps(trial, kills=True)]
    looped = "msrun in a retry loop, the script saving every 30 s"
    return [
        Row(
            "useful steps, a rank killed every 60 s", "steps", ours, "undisturbed", undisturbed, at_least=0.88
        ),
        Row("the same", "steps", ours, looped, msrun),
    ]


def _launched(folder: Path, wait: float, fields: Mapping[str, object]) -> AbstractContextManager[Trial]:
    limits = {"retry": {"max": 20}, "timeouts": {"step": "1h", "stop": "1s"}}
    return under_launch_with(folder, 2, _SCRIPT, f"{wait} 0", {**fields, **limits})


def _useful_steps(trial: Trial, kills: bool) -> float:
    """The furthest step, five minutes after the first."""
    began = trial.first_step()
    for due in range(_BETWEEN_KILLS, _SECONDS, _BETWEEN_KILLS) if kills else ():
        time.sleep(max(0, began + due - time.time()))
        trial.kill_rank(1)
    time.sleep(max(0, began + _SECONDS - time.time()))
    return max(step for when, step in _progress(trial) if when <= began + _SECONDS)


def _turn(trial: Trial) -> float:
    """Its mean step in milliseconds, while the other job's ranks are suspended."""
    began = time.time()
    for process in trial.ranks():
        process.resume()
    time.sleep(_TURN_SECONDS)
    for process in trial.ranks():
        process.suspend()
    times = [when for when, _ in _progress(trial) if when > began]
    return 1000 * (times[-1] - times[0]) / (len(times) - 1)


def _progress(trial: Trial) -> list[tuple[float, int]]:
    lines = (trial.folder / "progress-0").read_text().split("\n")[:-1]
    return [(float(when), int(step)) for when, step in map(str.split, lines)]
