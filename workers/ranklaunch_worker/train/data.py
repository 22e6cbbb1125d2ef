"""Which samples a rank sees at a step. Nothing here has state, so the step is the data position."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ranklaunch_worker.session import UsageError

Array = NDArray[Any]
# Arrays and numbers are stacked into a batch. Any other item reaches only `score` and `picture`.
Sample = Sequence[Any]
Batch = tuple[Array, ...]


class Stream(enum.IntEnum):
    """Keeps the uses of one seed apart. Changing a value changes every seeded run."""

    WEIGHTS = 1
    ORDER = 2
    SAMPLE = 3


def generator(seed: int, stream: Stream, *keys: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(stream), *keys)))


class Dataset(Protocol):
    """It may also have `name(index)`, which names a sample's image."""

    def __len__(self) -> int: ...

    def sample(self, index: int, rng: np.random.Generator | None) -> Sample:
        """One sample. All randomness must come from `rng`, which is None in validation."""


class Arrays:
    """A data set in memory: sample `i` is row `i` of each array."""

    def __init__(self, *columns: Array) -> None:
        if len({len(column) for column in columns}) != 1:
            raise ValueError(f"the arrays must be equally long, not {[len(column) for column in columns]}")
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns[0])

    def sample(self, index: int, rng: np.random.Generator | None) -> Sample:
        return [column[index] for column in self.columns]


@dataclass(frozen=True)
class Loader:
    """Training batches: each epoch is a fresh shuffle, less the samples that fill no global batch."""

    dataset: Dataset
    batch_size: int
    seed: int
    rank: int
    world_size: int
    accumulate: int = 1

    def __post_init__(self) -> None:
        if self.steps_per_epoch == 0:
            times = f", {self.accumulate} times," if self.accumulate > 1 else ""
            most = len(self.dataset) // (self.world_size * self.accumulate)
            remedy = (
                f"set params.batch_size to {most} or less" if most else "it needs more data or fewer ranks"
            )
            raise UsageError(
                f"the global batch of {self.global_batch} (batch_size {self.batch_size}{times} on each of "
                f"{self.world_size} ranks) is larger than the {len(self.dataset)} training samples: {remedy}"
            )

    @property
    def per_step(self) -> int:
        return self.batch_size * self.accumulate

    @property
    def global_batch(self) -> int:
        return self.per_step * self.world_size

    @property
    def steps_per_epoch(self) -> int:
        return len(self.dataset) // self.global_batch

    def indices(self, step: int) -> list[int]:
        """This rank's slice of the global batch of `step`, counting from 1."""
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        start = position * self.global_batch + self.rank * self.per_step
        order = _shuffled(len(self.dataset), self.seed, epoch)
        return [int(index) for index in order[start : start + self.per_step]]

    def sample(self, step: int, index: int) -> Sample:
        # A generator per sample, so that a sample looks the same whichever rank or thread draws it.
        return self.dataset.sample(index, generator(self.seed, Stream.SAMPLE, step, index))


def validation_share(size: int, batch_size: int, rank: int, world_size: int) -> list[list[int]]:
    """This rank's batches of indices. Those from `size` on are padding.

    So every rank has as many batches, and all have one shape: another would be compiled again.
    """
    count = math.ceil(size / (batch_size * world_size))
    share = range(rank, count * batch_size * world_size, world_size)
    return [list(share[start : start + batch_size]) for start in range(0, len(share), batch_size)]


def stack(samples: Sequence[Sample]) -> Batch:
    columns = [
        column for column in zip(*samples) if isinstance(column[0], (np.ndarray, np.generic, int, float))
    ]
    for column in columns:
        if len(shapes := {np.shape(item) for item in column}) > 1:
            raise UsageError(f"the samples of a batch have the shapes {sorted(shapes)}: resize them to one")
    stacked = (np.stack(column) for column in columns)
    return tuple(array.astype(np.float32) if array.dtype == np.float64 else array for array in stacked)


@functools.lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int) -> Array:
    return generator(seed, Stream.ORDER, epoch).permutation(size)
