"""The reading commands and `resume` on a run of a million steps, against one of a tenth of that.

A real job of 8 ranks makes each folder, and fails at once. The store's own writer then adds 20 metrics for
each rank and step, a kilobyte of logs a step, and a checkpoint's event every 1,000 steps. That takes 21 GB.
Each sample is a new process: its wall time, and its peak memory. The live view draws on a pseudo-terminal.
`resume` is the whole of one more attempt, which fails at once too.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import random
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from benchmarks.invocation import LAUNCH, clean_environment, write_cpu_job
from benchmarks.rows import Row, alternate
from ranklaunch.store.logs import Source
from ranklaunch.store.run import RunFolder
from ranklaunch.store.summary import Summary
from ranklaunch.store.writer import RunWriter
from ranklaunch.wire.events import Point

_STEPS = (1_000_000, 100_000)
_RANKS, _STEPS_A_BATCH = 8, 10
_NAMES = ["loss", "lr", "reader_cost", "compute_cost", "batch_cost", *(f"metric_{n}" for n in range(15))]
_LINE = b"epoch: 1 step: 2, loss is 1.04".ljust(124, b".") + b"\n"
# A child's peak starts at its parent's, so a small parent stands between.
_NOTING_ITS_PEAK = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
open("peak", "w").write(str(usage.ru_maxrss))
sys.exit(os.waitstatus_to_exitcode(status))
"""
_COMMANDS = ("status", "metrics", "report -o report.html", "logs --tail 100", "status --watch", "resume")


def measure(folder: Path, rounds: int) -> list[Row]:
    folders = [folder / str(steps) for steps in _STEPS]
    runs = list(map(_failed_run, folders))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        summaries, filled = pool.map(_summarise, _STEPS), pool.map(_fill, runs, _STEPS)
        for run, summary, _ in zip(runs, summaries, filled, strict=True):
            summary.write(run)
    os.sync()
    rows = []
    for command in _COMMANDS:
        contenders = [functools.partial(_cost, command, one) for one in folders]
        alternate(1, *contenders)
        (seconds, memory), (short_seconds, short_memory) = (
            zip(*samples, strict=True) for samples in alternate(rounds, *contenders)
        )
        name = f"`launch {command.partition(' -o')[0]}` after 1,000,000 steps"
        rows.append(Row(name, "s", seconds, "after 100,000", short_seconds, at_most=2))
        rows.append(Row("its memory", "MB", memory, "after 100,000", short_memory, at_most=2))
    return rows


def _failed_run(folder: Path) -> RunFolder:
    folder.mkdir()
    command = write_cpu_job(folder, _RANKS, {"run": "exit 9", "framework": "none", "retry": {"max": 0}})
    subprocess.run(
        [*command, "--run-dir", "runs/run"], cwd=folder, env=clean_environment(), capture_output=True
    )
    return RunFolder(folder / "runs/run")


def _batches(steps: int) -> Iterator[dict[int, list[Point]]]:
    rng = random.Random(0)
    values = [{name: round(rng.random(), 3) for name in _NAMES} for _ in range(9973)]
    for first in range(1, steps + 1, _STEPS_A_BATCH):
        batch = range(first, first + _STEPS_A_BATCH)
        yield {
            rank: [(1e9 + step, step, values[(step * _RANKS + rank) % len(values)]) for step in batch]
            for rank in range(_RANKS)
        }


def _fill(run: RunFolder, steps: int) -> None:
    with closing(RunWriter(run)) as writer:
        for by_rank in _batches(steps):
            writer.add_metrics(1, by_rank)
            when, step, _ = by_rank[0][-1]
            for rank in by_rank:
                writer.add_log(Source(1, rank, "stdout"), when, _LINE * _STEPS_A_BATCH)
            if step % 1000 == 0:
                writer.add_event("checkpoint", step=step, bytes=10**8)
        writer.write_status(run.stored_status() | {"step": steps, "furthest_step": steps})


def _summarise(steps: int) -> Summary:
    summary = Summary()
    for by_rank in _batches(steps):
        for rank, points in by_rank.items():
            for point in points:
                summary.add(1, rank, *point)
    return summary


def _cost(command: str, folder: Path) -> tuple[float, float]:
    """Seconds and megabytes."""
    ours, terminal = os.openpty()
    shown = bytearray()

    def read() -> None:
        with suppress(OSError), open(ours, "rb", buffering=0) as file:
            while data := file.read(1 << 16):
                shown.extend(data)

    (reader := threading.Thread(target=read)).start()
    words, began = command.split() + ["--start-over"] * (command == "resume"), time.perf_counter()
    env = clean_environment() | {"TERM": "xterm", "COLUMNS": "120", "LINES": "40"}
    argv = [sys.executable, "-c", _NOTING_ITS_PEAK, LAUNCH, *words]
    process = subprocess.Popen(argv, cwd=folder, env=env, stdout=terminal, stderr=terminal)
    code, seconds = process.wait(), time.perf_counter() - began
    os.close(terminal)
    reader.join()
    if code != (9 if command == "resume" else 0):
        raise RuntimeError(f"launch {command} failed:\n{shown.decode()[-3000:]}")
    return seconds, int((folder / "peak").read_text()) * 1024 / 1e6
