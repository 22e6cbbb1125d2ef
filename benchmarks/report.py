"""The benchmark behind scripts/bench-report."""

from __future__ import annotations

import random
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.invocation import LAUNCH
from ranklaunch.store.logs import Source
from ranklaunch.store.writer import RunWriter

_POINTS = 1_000_000
_SHAPES = [(8, 5), (1, 1), (1000, 5), (2, 500)]  # ranks and metrics
_NAMES = ["loss", "lr", "reader_cost", "compute_cost", "batch_cost"]
_LOG_CHUNK = b"epoch: 1 step: 2, loss is 1.04, and more words\n" * 1000
_REPEATS = 3


def main() -> None:
    print("ranks  metrics  seconds  CPU seconds  page MB")
    for ranks, metrics in _SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            run, page = Path(folder, "run"), Path(folder, "report.html")
            _generate(run, ranks, metrics)
            timings = [_time_report(run, page) for _ in range(_REPEATS)]
            wall, processor = map(statistics.median, zip(*timings, strict=True))
            print(f"{ranks:5}  {metrics:7}  {wall:7.1f}  {processor:11.1f}  {page.stat().st_size / 1e6:7.2f}")


def _generate(folder: Path, ranks: int, metrics: int) -> None:
    writer, rng = RunWriter.create("job", "run: x\n", [], folder), random.Random(0)
    names = [*_NAMES, *(f"metric_{n}" for n in range(metrics))][:metrics]
    steps = range(1, _POINTS // ranks // metrics + 1)
    for rank in range(ranks):
        points = [(1e9 + step, step, {name: rng.random() for name in names}) for step in steps]
        writer.add_metrics(1, {rank: points})
        for second in range(1000 // ranks):
            writer.add_log(Source(1, rank, "stdout"), 1e9 + second, _LOG_CHUNK)
    for step in range(6):
        for number in range(10):
            _add_image(writer, step, f"sample {number}", rng.randbytes(3 << 18))
    row = {"host": "node-a", "pid": 100, "phase": "exited", "step": steps[-1]}
    rows = [row | {"rank": rank, "device": rank} for rank in range(ranks)]
    ending = {"state": "succeeded", "exit_code": 0, "attempts": 1, "step": steps[-1], "ranks": rows}
    writer.write_status(writer.run.stored_status() | ending)
    writer.close()


def _add_image(writer: RunWriter, step: int, name: str, pixels: bytes) -> None:
    path = writer.run.image_file(1, 0, step, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.frombytes("RGB", (512, 512), pixels).save(path, compress_level=1)
    file = str(path.relative_to(writer.run.path))
    writer.add_event("image", attempt=1, rank=0, step=step, name=name, file=file)


def _time_report(run: Path, page: Path) -> tuple[float, float]:
    """Wall and processor seconds."""
    began, used = time.perf_counter(), _processor_seconds()
    subprocess.run([LAUNCH, "report", run, "-o", page], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began, _processor_seconds() - used


def _processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main()
