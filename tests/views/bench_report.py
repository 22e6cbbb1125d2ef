"""The benchmark behind scripts/bench-report."""

import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image
from shown_run import ShownRun

POINTS = 1_000_000
SHAPES = [(8, 5), (1, 1), (1000, 5), (2, 500)]  # ranks and metrics
NAMES = ["loss", "lr", "reader_cost", "compute_cost", "batch_cost"]
REPEATS = 3


def generated_run(folder, ranks, metrics):
    run, rng = ShownRun(folder, ranks), random.Random(0)
    names = [*NAMES, *(f"metric_{n}" for n in range(metrics))][:metrics]
    steps = range(1, POINTS // ranks // metrics + 1)
    for rank in range(ranks):
        points = [(1e9 + step, step, {name: rng.random() for name in names}) for step in steps]
        run.writer.add_metrics(1, rank, points)
        for _ in range(1000 // ranks):
            run.log(b"epoch: 1 step: 2, loss is 1.04, and more words\n" * 1000, rank)
    for step in range(6):
        for name in range(10):
            run.image(step, f"sample {name}", Image.frombytes("RGB", (512, 512), rng.randbytes(3 << 18)))
    run.end(step=steps[-1])


def processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main():
    print("ranks  metrics  seconds  CPU seconds  page MB")
    for ranks, metrics in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            run, page = Path(folder, "run"), Path(folder, "report.html")
            generated_run(run, ranks, metrics)
            timings = []
            for _ in range(REPEATS):
                began, used = time.perf_counter(), processor_seconds()
                command = [sys.executable, "-m", "ranklaunch", "report", run, "-o", page]
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
                timings.append((time.perf_counter() - began, processor_seconds() - used))
            wall, processor = map(statistics.median, zip(*timings, strict=True))
            print(f"{ranks:5}  {metrics:7}  {wall:7.1f}  {processor:11.1f}  {page.stat().st_size / 1e6:7.2f}")


if __name__ == "__main__":
    main()
