"""Log lines taken in by a real job, with its console running.

Two ranks print numbered lines of about 100 bytes as fast as they can, one `print` for each, unbuffered as
every rank is. A sample is one burst of both: from the first `print` until the last byte is in the run
folder. Afterwards `launch logs --raw` must give back every byte of every burst.
"""

from __future__ import annotations

import subprocess
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from benchmarks.invocation import LAUNCH
from benchmarks.plain_job import run_plain_job
from benchmarks.rows import Row

_RANKS, _LINES = 2, 250_000  # for each rank and burst
_LINE = "[INFO] rank %d, burst %03d: read record %07d of the training set and put it into the next batch"
_SCRIPT = f"""
import os, pathlib, sys, time
rank = int(os.environ["RANK_ID"])
pathlib.Path(f"ready-{{rank}}").touch()
for burst in range(int(sys.argv[1])):
    while not os.path.exists(f"go-{{burst}}"):
        time.sleep(0.005)
    for number in range({_LINES}):
        print({_LINE!r} % (rank, burst, number))
while not os.path.exists("leave"):
    time.sleep(0.05)
"""


def measure(folder: Path, rounds: int) -> list[Row]:
    (folder / "flood.py").write_text(_SCRIPT)
    burst_bytes = len(_burst(0, 0))
    logs = [folder / f"run/logs/attempt-1/rank-{rank}.stdout" for rank in range(_RANKS)]
    rates = []
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run_plain_job, folder, ["python", "flood.py", str(rounds)], _RANKS)
        try:
            _await_files([folder / f"ready-{rank}" for rank in range(_RANKS)], 0, job)
            for burst in range(rounds):
                began = time.perf_counter()
                (folder / f"go-{burst}").touch()
                _await_files(logs, (burst + 1) * burst_bytes, job)
                rates.append(_RANKS * _LINES / (time.perf_counter() - began))
        finally:
            for name in ("leave", *(f"go-{burst}" for burst in range(rounds))):
                (folder / name).touch()
    for rank in range(_RANKS):
        command = [LAUNCH, "logs", str(job.result()), "--raw", "--rank", str(rank)]
        if subprocess.check_output(command) != b"".join(_burst(rank, burst) for burst in range(rounds)):
            raise RuntimeError(f"the log of rank {rank} is not what it printed")
    return [Row("log lines taken in, none lost", "a second", rates, at_least=100_000)]


def _burst(rank: int, burst: int) -> bytes:
    return "".join(_LINE % (rank, burst, number) + "\n" for number in range(_LINES)).encode()


def _await_files(paths: list[Path], size: int, job: Future[Path]) -> None:
    deadline = time.monotonic() + 120
    while not all(path.exists() and path.stat().st_size >= size for path in paths):
        if job.done() or time.monotonic() > deadline:
            raise RuntimeError(f"{paths[0].name} never reached {size} bytes") from (
                job.exception() if job.done() else None
            )
        time.sleep(0.01)
