"""Many ranks: 64 real ones, and up to 4,096 simulated ones.

The real job runs once. Its ranks wait for each other, then print and report a step a second; the last line
of rank 0 tells what the launcher's process used meanwhile, Ray's calls and the console included.

Each simulated job (see `simulation`) has a new process that may open 1,024 files. Its time is CPU time, and
its memory is what its peak adds to that after the imports. Both are given for one rank, so linear growth is a
ratio of 1. The two jobs that differ in length run once.
"""

from __future__ import annotations

import functools
import json
import resource
import shutil
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.apart import in_fresh_process
from benchmarks.plain_job import run_plain_job
from benchmarks.rows import Row, alternate
from benchmarks.simulation import Simulation
from ranklaunch.store.run import RunFolder

_REAL_RANKS, _REAL_STEPS = 64, 10
_SIZES, _STEPS = (256, 1024, 4096), 4
_SHORT, _LONG = 100, 400
_SCRIPT = f"""
import json, os, time
import ranklaunch_worker as job

def launchers_seconds():
    with open("run/status.json") as status:
        pid = json.load(status)["driver"]["pid"]
    with open("/proc/%d/stat" % pid) as stat:
        return sum(map(int, stat.read().rpartition(")")[2].split()[11:13])) / os.sysconf("SC_CLK_TCK")

os.makedirs("ready/" + os.environ["RANK_ID"])
while len(os.listdir("ready")) < {_REAL_RANKS}:
    time.sleep(0.2)
began, before = time.monotonic(), launchers_seconds()
for step in range(1, {_REAL_STEPS} + 1):
    time.sleep(1)
    job.report(step, loss=1 / step)
    print("step", step)
print((launchers_seconds() - before) / (time.monotonic() - began))
"""


class _Cost(NamedTuple):
    seconds: float
    megabytes: float


def measure(folder: Path, rounds: int) -> list[Row]:
    return _real_ranks(folder / "real") + _simulated_ranks(folder, rounds)


def _simulated_ranks(folder: Path, rounds: int) -> list[Row]:
    costs = alternate(rounds, *(functools.partial(_cost, folder, size, _STEPS) for size in _SIZES))
    rows = []
    for what, unit, field in (("time", "ms", "seconds"), ("memory", "kB", "megabytes")):
        smallest, *larger = (
            [1000 * getattr(cost, field) / size for cost in samples]
            for size, samples in zip(_SIZES, costs, strict=True)
        )
        for size, ours in zip(_SIZES[1:], larger, strict=True):
            name = f"driver {what} for each of {size:,} simulated ranks"
            rows.append(Row(name, unit, ours, f"of {_SIZES[0]}", smallest, at_most=1.25))
    short, long = (_cost(folder, _SIZES[0], steps) for steps in (_SHORT, _LONG))
    name = f"driver memory after {_LONG} steps of {_SIZES[0]} simulated ranks"
    rate = _SIZES[0] * _LONG / long.seconds
    return [
        *rows,
        Row(name, "MB", [long.megabytes], f"after {_SHORT}", [short.megabytes], at_most=1.1),
        Row("reports stored, each five values and a line, without Ray", "a second", [rate]),
    ]


def _real_ranks(folder: Path) -> list[Row]:
    began = time.perf_counter()
    run = RunFolder(run_plain_job(folder, ["python", "-c", _SCRIPT], _REAL_RANKS))
    seconds = time.perf_counter() - began
    reported = {(point["rank"], point["step"]) for point in run.metrics()}
    if len(reported) != _REAL_RANKS * _REAL_STEPS:
        raise RuntimeError(f"only {len(reported)} steps of {_REAL_RANKS} ranks were recorded")
    share = float((run.logs / "attempt-1/rank-0.stdout").read_text().split()[-1])
    return [
        Row(f"{_REAL_RANKS} real ranks, a job of {_REAL_STEPS} s from start to exit", "s", [seconds]),
        Row("the launcher's CPU while they make a step a second", "% of a core", [100 * share]),
    ]


def _cost(folder: Path, world_size: int, steps: int) -> _Cost:
    try:
        return in_fresh_process(_simulate, folder / "simulated", world_size, steps)
    finally:
        shutil.rmtree(folder / "simulated", ignore_errors=True)


def _simulate(folder: Path, world_size: int, steps: int) -> _Cost:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    before, began = psutil.Process().memory_info().rss, time.process_time()
    simulation = Simulation(folder, world_size)
    status = simulation.whole_job(steps)
    seconds = time.process_time() - began
    # Not getrusage, whose peak may be that of the parent process.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
    if status["state"] != "succeeded" or simulation.logged_lines() != world_size * steps:
        raise RuntimeError(f"the simulated job went wrong: {status['state']}, {json.dumps(status['cause'])}")
    return _Cost(seconds, (peak - before) / 1e6)
