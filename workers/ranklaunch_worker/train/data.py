"""Which samples a rank sees at a step. Nothing here has state, so the step is the data position."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ranklaunch_worker.session import UsageError

Array = NDArray[Any]
Batch = tuple[Array, ...]


class Stream(enum.IntEnum):
    """Keeps the uses of one seed apart. Changing a value changes every seeded run."""

    WEIGHTS = 1
    ORDER = 2
    SAMPLE = 3


def generator(seed: int, stream: Stream, *keys: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(stream), *keys)))


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def sample(self, index: int, rng: np.random.Generator | None) -> Sequence[Array]:
        """One sample. All randomness must come from `rng`, which is None in validation."""


@dataclass(frozen=True)
class Loader:
    """Training batches: each epoch is a fresh shuffle, less the samples that fill no global batch."""

    dataset: Dataset
    batch_size: int
    seed: int
    rank: int
    world_size: int

    def __post_init__(self) -> None:
        if self.steps_per_epoch == 0:
            raise UsageError(
                f"the global batch of {self.global_batch} (batch_size {self.batch_size} on each of "
                f"{self.world_size} ranks) is larger than the {len(self.dataset)} training samples: "
                f"set params.batch_size to {len(self.dataset) // self.world_size} or less"
            )

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @property
    def steps_per_epoch(self) -> int:
        return len(self.dataset) // self.global_batch

    def indices(self, step: int) -> list[int]:
        """This rank's slice of the global batch of `step`, counting from 1."""
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        start = position * self.global_batch + self.rank * self.batch_size
        order = _shuffled(len(self.dataset), self.seed, epoch)
        return [int(index) for index in order[start : start + self.batch_size]]

    def batch(self, step: int) -> Batch:
        # A generator per sample, so that a sample looks the same whichever rank draws it.
        samples = [
            self.dataset.sample(index, generator(self.seed, Stream.SAMPLE, step, index))
            for index in self.indices(step)
        ]
        return _stack(samples)


def validation_batches(
    dataset: Dataset, batch_size: int, rank: int, world_size: int
) -> Iterator[tuple[Batch, int]]:
    """This rank's share, as (batch, number of leading samples that count).

    The last batch is padded, because another shape would be compiled again.
    """
    share = range(rank, len(dataset), world_size)
    for start in range(0, len(share), batch_size):
        samples = [dataset.sample(index, None) for index in share[start : start + batch_size]]
        yield _stack(samples + samples[-1:] * (batch_size - len(samples))), len(samples)


@functools.lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int) -> Array:
    return generator(seed, Stream.ORDER, epoch).permutation(size)


def _stack(samples: Sequence[Sequence[Array]]) -> Batch:
    return tuple(np.stack(column) for column in zip(*samples))
