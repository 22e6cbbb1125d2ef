"""Reading samples ahead of the step that needs them, and bringing batches to the device."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Callable

import mindspore as ms

from ranklaunch_worker.train.data import Batch, Loader, Sample, stack
from ranklaunch_worker.train.params import TrainParams

BATCHES_AHEAD = 2
Reading = Callable[[], Sample]
Tensors = Sequence[ms.Tensor]


def read_ahead(
    batches: Iterable[Sequence[Reading]], threads: int, ahead: int = BATCHES_AHEAD
) -> Generator[list[Sample], None, None]:
    """Each batch's samples. A sample that fails does so in its turn, not when it is read."""
    if not threads:
        yield from ([read() for read in batch] for batch in batches)
        return
    pool = ThreadPoolExecutor(threads, "reader")
    try:
        ordered = ([pool.submit(read) for read in batch] for batch in batches)
        waiting = deque(itertools.islice(ordered, ahead))
        while waiting:
            samples = [future.result() for future in waiting.popleft()]
            waiting.extend(itertools.islice(ordered, 1))
            yield samples
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Batches:
    """The training batches of some steps; with accumulation, several to a step."""

    def __init__(self, loader: Loader, steps: range, threads: int) -> None:
        self.loader, self.steps, self.threads = loader, steps, threads

    def __len__(self) -> int:
        return len(self.steps) * self.loader.accumulate

    def __iter__(self) -> Iterator[Batch]:
        ahead = max(BATCHES_AHEAD, self.loader.accumulate)  # a step takes all of its batches at once
        return map(stack, read_ahead(self._readings(), self.threads, ahead))

    def _readings(self) -> Iterator[list[Reading]]:
        loader = self.loader
        for step in self.steps:
            readings: list[Reading] = [
                functools.partial(loader.sample, step, i) for i in loader.indices(step)
            ]
            for start in range(0, len(readings), loader.batch_size):
                yield readings[start : start + loader.batch_size]


def on_device(batches: Batches, params: TrainParams) -> Iterator[Tensors]:
    if not params.data_sink:
        return ([ms.Tensor(array) for array in batch] for batch in batches)
    columns = [f"column{number}" for number in range(len(next(iter(batches))))]
    dataset = ms.dataset.GeneratorDataset(batches, columns, shuffle=False)
    # One batch at a time: each step's rate, overflow and stop are decided on the host.
    next_batch = ms.data_sink(lambda *batch: batch, dataset, sink_size=1)
    return (next_batch() for _ in range(len(batches)))
