"""Everything that ranks say to each other. Every rank must make the same calls in the same order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import communication, ops

from ranklaunch_worker import session
from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train import cpu_tuning
from ranklaunch_worker.train.data import Array
from ranklaunch_worker.train.devices import device_for
from ranklaunch_worker.train.tensors import flatten, unflatten

# 8 MB of float32. Both a message per tensor and one message for all are slower.
BUCKET_VALUES = 2 * 1024 * 1024


@dataclass(frozen=True)
class Group:
    rank: int
    size: int

    def average_gradients(
        self, gradients: Sequence[ms.Tensor], splits: Sequence[int] | None = None
    ) -> Sequence[ms.Tensor]:
        """The mean over ranks of each tensor, in one message for each stretch between `splits`.

        This runs outside the graph, where buckets compile slowly.
        """
        if self.size == 1:
            return gradients
        averaged: list[ms.Tensor] = []
        for bucket in _split(gradients, splits) if splits else _buckets(gradients):
            total = ops.AllReduce()(flatten(bucket))  # MCCL can only sum
            averaged += unflatten(total, [tensor.shape for tensor in bucket], divisor=self.size)
        return averaged

    def gather(self, values: Array) -> Array:
        """Every rank's float32 vector, as the rows of a matrix."""
        if self.size == 1 or values.size == 0:
            return np.tile(values, (self.size, 1))
        gathered: Array = ops.AllGather()(ms.Tensor(values, ms.float32)).asnumpy()
        return gathered.reshape(self.size, -1).copy()

    def check_equal_size(self, size: int, what: str) -> None:
        """Each node reads its own copy of the data. With another size, it would shuffle otherwise."""
        high, low = self.gather(np.array(divmod(size, 2**20), np.float32)).astype(np.int64).T
        sizes = high * 2**20 + low
        for rank in np.flatnonzero(sizes != sizes[0]):
            raise UsageError(
                f"{what} has {sizes[0]:,} samples on rank 0 and {sizes[rank]:,} on rank {rank}: "
                "give every node the same files"
            )

    def note(self, text: str) -> None:
        """A remark for the console, which all ranks make and one sends."""
        if self.rank == 0:
            session.note(text)


def connect(environ: Mapping[str, str]) -> Group:
    device = device_for(environ)
    # No device id: MindSpore takes DEVICE_ID, and also checks it against the rank table.
    ms.set_device(device.target)
    if device.target == "CPU":
        cpu_tuning.apply()
    if int(environ.get("RANK_SIZE") or 1) == 1:
        return Group(0, 1)
    session.phase("connecting")
    communication.init(device.backend)
    return Group(communication.get_rank(), communication.get_group_size())


def _split(tensors: Sequence[ms.Tensor], splits: Sequence[int]) -> Iterator[list[ms.Tensor]]:
    ends = [0, *splits, len(tensors)]
    return filter(None, (list(tensors[start:end]) for start, end in zip(ends, ends[1:])))


def _buckets(tensors: Sequence[ms.Tensor]) -> Iterator[list[ms.Tensor]]:
    bucket: list[ms.Tensor] = []
    values = 0
    for tensor in tensors:
        if bucket and values + tensor.size > BUCKET_VALUES:
            yield bucket
            bucket, values = [], 0
        bucket.append(tensor)
        values += tensor.size
    if bucket:
        yield bucket
