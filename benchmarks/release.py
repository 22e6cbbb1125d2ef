"""This checkout beside the release that polled each rank: the launcher's CPU, the start and a recovery.

Both run in the same environment, from compiled copies of their sources. For the CPU, 64 ranks wait for each
other, then print and report a step a second. The launcher is every process of the job but the ranks' own:
the command with its driver and console, the actors, the guards and Ray.
"""

from __future__ import annotations

import compileall
import functools
import shutil
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

from benchmarks.invocation import clean_environment, write_cpu_job
from benchmarks.launchers import FOREVER, under_launch
from benchmarks.rows import Row, alternate

_RELEASE = "2e62cd5"
_ROOT = Path(__file__).parent.parent
_SOURCES = ("launcher", "workers")
_RANKS, _SECONDS = 64, 20
_SCRIPT = f"""
import itertools, os, time
import ranklaunch_worker as job

os.makedirs("ready/" + os.environ["RANK_ID"])
while len(os.listdir("ready")) < {_RANKS}:
    time.sleep(0.2)
for step in itertools.count(1):
    time.sleep(1)
    job.report(step, loss=1 / step)
    print("step", step)
"""


def measure(folder: Path, rounds: int) -> list[Row]:
    sides = _copies(folder)
    starts = {n: alternate(rounds, *(functools.partial(_start, folder, n, s) for s in sides)) for n in (2, 8)}
    recoveries = alternate(2 * rounds, *(functools.partial(_recovery, folder, side) for side in sides))
    ours, theirs = alternate(rounds, *(functools.partial(_cpu, folder, side) for side in sides))
    (whole, driver), (whole_then, driver_then) = zip(*ours, strict=True), zip(*theirs, strict=True)
    return [
        *(
            Row(f"cold start to first step, {ranks} ranks", "s", now, _RELEASE, then, at_most=1)
            for ranks, (now, then) in starts.items()
        ),
        Row("rank killed, to first step of the next attempt", "s", recoveries[0], _RELEASE, recoveries[1], 1),
        Row(f"the launcher's CPU, {_RANKS} real ranks", "% of a core", whole, _RELEASE, whole_then, 0.5),
        Row("of that, the driver's process", "% of a core", driver, _RELEASE, driver_then, 0.25),
    ]


def _copies(folder: Path) -> list[dict[str, str]]:
    """The environment that selects each: this checkout, then the release."""
    for name in _SOURCES:
        shutil.copytree(_ROOT / name, folder / "ours" / name, symlinks=True)
    archive = subprocess.check_output(["git", "archive", "--prefix=release/", _RELEASE, *_SOURCES], cwd=_ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    compileall.compile_dir(folder, quiet=2)
    return [
        {"PYTHONPATH": ":".join(f"{folder}/{side}/{n}" for n in _SOURCES)} for side in ("ours", "release")
    ]


def _start(folder: Path, ranks: int, env: Mapping[str, str]) -> float:
    with under_launch(folder, ranks, 1, env=env) as trial:
        return trial.first_step() - trial.began


def _recovery(folder: Path, env: Mapping[str, str]) -> float:
    with under_launch(folder, 2, FOREVER, attempts=2, env=env) as trial:
        trial.step_times(10)
        killed = trial.kill_rank(1)
        return trial.first_step(attempt=2) - killed


def _cpu(parent: Path, env: Mapping[str, str]) -> tuple[float, float]:
    """Of the whole launcher, and of the command's own process."""
    (folder := parent / "steady").mkdir()
    command = write_cpu_job(folder, _RANKS, {"run": ["python", "-c", _SCRIPT], "framework": "none"})
    quiet = subprocess.DEVNULL
    job = psutil.Popen(command, cwd=folder, env=clean_environment() | {**env}, stdout=quiet, stderr=quiet)
    try:
        while len(list(folder.glob("ready/*"))) < _RANKS:
            if job.poll() is not None:
                raise RuntimeError(f"the job exited with code {job.returncode}")
            time.sleep(0.5)
        time.sleep(5)
        living = (one for one in job.children(recursive=True) if one.status() != psutil.STATUS_ZOMBIE)
        launcher = [job, *(one for one in living if _SCRIPT not in one.cmdline())]
        before = list(map(_cpu_seconds, launcher))
        time.sleep(_SECONDS)
        shares = [100 * (_cpu_seconds(p) - then) / _SECONDS for p, then in zip(launcher, before, strict=True)]
        return sum(shares), shares[0]
    finally:
        job.terminate()
        job.wait()
        shutil.rmtree(folder)


def _cpu_seconds(process: psutil.Process) -> float:
    """From its CPU clock: the times in /proc have a grain of 10 ms."""
    return time.clock_gettime(~process.pid << 3 | 2)
