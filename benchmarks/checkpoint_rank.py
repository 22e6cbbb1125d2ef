"""What `checkpoint.py` measures: `python -m benchmarks.checkpoint_rank ROUNDS one|all RESULTS`."""

from __future__ import annotations

import json
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import mindspore as ms
import psutil

from benchmarks.rows import alternate
from ranklaunch_worker.recipes.resnet50.params import ResNet50Params
from ranklaunch_worker.recipes.resnet50.recipe import ResNet50
from ranklaunch_worker.replicas import digest_of
from ranklaunch_worker.train import collectives, loop, preparation, reader

# Short steps, so that their own spread hides little.
PARAMS = ResNet50Params(
    dataset="synthetic", classes=1000, image_size=32, batch_size=2, steps=10_000, lr=1e-4, log_every=0
)
_PLAIN_STEPS = 2


class Bench:
    def __init__(self) -> None:
        group = collectives.connect({})
        self.trainer = loop.Trainer("resnet50", preparation.build(ResNet50, PARAMS, group), PARAMS, group)
        steps = range(1, self.trainer.total_steps)
        self.batches = reader.on_device(reader.Batches(self.trainer.loader, steps, 0), PARAMS)
        self.step = 0
        self.pauses: list[float] = []

    def train(self) -> None:
        self.step += 1
        self.trainer.train(self.step, self.batches)
        self.trainer.saver.check()

    def stall(self) -> float:
        plain = [seconds(self.train) for _ in range(_PLAIN_STEPS)]
        written = Path("checkpoints", str(self.step))
        self.pauses.append(seconds(lambda: self.trainer.save(self.step)))
        beside = []
        while not written.exists():
            beside.append(seconds(self.train))
        shutil.rmtree(written)
        plain += [seconds(self.train) for _ in range(_PLAIN_STEPS)]
        return self.pauses[-1] + max(0, sum(beside) - len(beside) * median(plain))

    def stock(self) -> float:
        state, file = self.trainer.state, Path("stock.ckpt")
        tensors = [{"name": name, "data": data} for name, data in (state.model | state.optimizers).items()]

        def save() -> None:
            ms.save_checkpoint(tensors, str(file))
            with file.open("rb") as saved:
                os.fsync(saved.fileno())

        taken = seconds(save)
        file.unlink()
        return taken

    def digest(self) -> float:
        return seconds(lambda: digest_of(self.trainer.recipe.net.trainable_params()))


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def leave_the_writer_a_core() -> None:
    allowed = os.sched_getaffinity(0)
    [writer] = [thread.native_id for thread in threading.enumerate() if thread.name.startswith("saver")]
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, {max(allowed) if thread.id == writer else min(allowed)})


def main(rounds: int, cores: str, results: Path) -> None:
    bench = Bench()
    bench.train()
    bench.stall()  # starts the writer's thread
    if cores == "one":
        leave_the_writer_a_core()
    with bench.trainer.saver:
        stalls, stock, digests = alternate(rounds + 1, bench.stall, bench.stock, bench.digest)
    found = {"stalls": stalls, "pauses": bench.pauses, "stock": stock, "digests": digests}
    results.write_text(json.dumps({name: samples[-rounds:] for name, samples in found.items()}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
