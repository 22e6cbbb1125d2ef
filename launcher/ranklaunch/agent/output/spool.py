"""A node's news on its way to the driver.

If the driver falls behind, it waits in files on the node, and training goes on. Each answer to a poll costs
both ends a Ray call, so steps and output travel together once a second. Any other event leaves at once.
"""

import asyncio
import contextlib
import os
import pickle
import time
from collections import deque
from pathlib import Path
from typing import Generic, TypeVar

from ranklaunch import files
from ranklaunch.wire.events import Event, Metrics, Output, RankEvent

MEMORY_BYTES = 8 << 20
DISK_BYTES = 256 << 20  # beyond that, ranks that print wait
BATCH_BYTES = 4 << 20
T = TypeVar("T")


class Spool(Generic[T]):
    """A queue that overflows to disk."""

    def __init__(self, overflow: Path) -> None:
        self.records: deque[bytes | tuple[int, int]] = deque()  # in memory, or offset and size on disk
        self.in_memory = self.on_disk = self._file_end = 0
        self._file = overflow

    def put(self, record: T) -> None:
        data = pickle.dumps(record)
        if self.in_memory > MEMORY_BYTES:
            with contextlib.suppress(OSError):  # on a full disk, memory is still better than loss
                files.write_at(self._file, self._file_end, data)
                self.records.append((self._file_end, len(data)))
                self._file_end += len(data)
                self.on_disk += len(data)
                return
        self.records.append(data)
        self.in_memory += len(data)

    def take(self) -> list[T]:
        batch, size, read = [], 0, 0
        while self.records and size < BATCH_BYTES:
            if isinstance(data := self.records.popleft(), bytes):
                self.in_memory -= len(data)
            else:
                read, self.on_disk = sum(data), self.on_disk - data[1]
                data = files.read_at(str(self._file), *data)
            batch.append(pickle.loads(data))
            size += len(data)
        if self._file_end and not self.records:
            os.truncate(self._file, 0)
            self._file_end = 0
        elif read:
            files.free_up_to(self._file, read)
        return batch


class Outbox:
    def __init__(self, folder: Path) -> None:
        self.gather_seconds = 1.0
        self._events, self._output = Spool[Event](folder / "events"), Spool[Output](folder / "output")
        self._is_draining = False
        self._pressing = asyncio.Event()

    def put(self, event: Event) -> None:
        self._output.put(event) if isinstance(event, Output) else self._events.put(event)
        if not isinstance(event, Output | Metrics) or self._output.in_memory >= BATCH_BYTES:
            self._pressing.set()

    @property
    def is_full(self) -> bool:
        return self._output.on_disk + self._events.on_disk > DISK_BYTES

    def drain(self) -> None:
        """The attempt will add nothing more."""
        self._is_draining = True
        self._pressing.set()

    async def take(self) -> tuple[list[Event], list[Output], bool]:
        """The oldest events and output, within a second; and whether they are the attempt's last."""
        seconds = self.gather_seconds - time.time() % self.gather_seconds  # so all nodes show the same step
        timer = asyncio.get_running_loop().call_later(seconds, self._pressing.set)
        await self._pressing.wait()
        timer.cancel()
        events, output = _joined(self._events.take()), self._output.take()
        if self._events.records or self._output.records:
            return events, output, False
        is_drained, self._is_draining = self._is_draining, False
        self._pressing.clear()
        return events, output, is_drained


def _joined(events: list[Event]) -> list[Event]:
    """A rank's metrics that follow each other become one event."""
    joined: list[Event] = []
    last: dict[int, RankEvent] = {}
    for event in events:
        if isinstance(event, RankEvent):
            before = last.get(event.rank)
            if isinstance(event, Metrics) and isinstance(before, Metrics) and before.epochs == event.epochs:
                before.points.extend(event.points)
                continue
            last[event.rank] = event
        joined.append(event)
    return joined
