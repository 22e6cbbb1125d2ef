"""A queue toward the driver that overflows to disk: a slow driver blocks nothing and loses nothing.

Each answer costs both ends a Ray call, which takes CPU from training. So steps and output that come in quick
succession travel together, while any other news leaves at once, with all that came before it.
"""

from __future__ import annotations

import asyncio
import contextlib
import marshal
import os
import time
from collections import deque
from pathlib import Path
from typing import Any

MEMORY_BYTES = 8 << 20
BATCH_BYTES = 4 << 20
GATHER_SECONDS = 1.0


class Spool:
    def __init__(self, overflow: Path) -> None:
        self._file = os.open(overflow, os.O_RDWR | os.O_CREAT, 0o600)
        self._records: deque[bytes | tuple[int, int]] = deque()  # in memory, or size and offset on disk
        self._in_memory = 0
        self._file_end = 0
        self._filled = asyncio.Event()
        self._pressing = asyncio.Event()
        self._gathers_until = 0.0
        self.gather_seconds = GATHER_SECONDS

    def put(self, record: Any) -> None:
        data = marshal.dumps(record)
        if self._in_memory > MEMORY_BYTES and self._write(data):
            self._records.append((len(data), self._file_end))
            self._file_end += len(data)
        else:
            self._records.append(data)
            self._in_memory += len(data)
        self._filled.set()
        if self._in_memory >= BATCH_BYTES or not (_is_output(record) or _is_metrics(record)):
            self._pressing.set()

    async def take(self, seconds: float) -> list[Any]:
        """The oldest records, waiting for no longer than that."""
        deadline = time.monotonic() + seconds
        await _wait(self._pressing, min(deadline, self._gathers_until))
        await _wait(self._filled, deadline)
        batch: list[Any] = []
        size = 0
        while self._records and size < BATCH_BYTES:
            data = self._records.popleft()
            if isinstance(data, bytes):
                self._in_memory -= len(data)
            else:
                data = os.pread(self._file, *data)
            _add(batch, marshal.loads(data))
            size += len(data)
        if batch:  # by the wall clock, so that all ranks answer together and show the same step
            self._gathers_until = time.monotonic() + self.gather_seconds - time.time() % self.gather_seconds
        if self._records:
            self._pressing.set()
        else:
            self._filled.clear()
            self._pressing.clear()
            if self._file_end:
                os.ftruncate(self._file, 0)
                self._file_end = 0
        return batch

    def _write(self, data: bytes) -> bool:
        try:
            return os.pwrite(self._file, data, self._file_end) == len(data)
        except OSError:
            return False  # on a full disk, memory is still better than loss


async def _wait(event: asyncio.Event, until: float) -> None:
    if not event.is_set() and (seconds := until - time.monotonic()) > 0:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(event.wait(), seconds)


def _add(batch: list[Any], record: Any) -> None:
    """Metrics that differ only in their points become one event, which the driver stores in one write."""
    last = batch[-1] if batch else None
    if last and _is_metrics(last) and _is_metrics(record) and last | {"points": record["points"]} == record:
        last["points"] += record["points"]
    else:
        batch.append(record)


def _is_output(record: Any) -> bool:
    return isinstance(record, tuple)


def _is_metrics(record: Any) -> bool:
    return isinstance(record, dict) and record["kind"] == "metrics"
