"""A queue toward the driver that overflows to disk: a slow driver blocks nothing and loses nothing."""

from __future__ import annotations

import asyncio
import contextlib
import marshal
import os
from collections import deque
from pathlib import Path
from typing import Any

MEMORY_BYTES = 8 << 20
BATCH_BYTES = 4 << 20


class Spool:
    def __init__(self, overflow: Path) -> None:
        self._file = os.open(overflow, os.O_RDWR | os.O_CREAT, 0o600)
        self._records: deque[bytes | tuple[int, int]] = deque()  # in memory, or size and offset on disk
        self._in_memory = 0
        self._file_end = 0
        self._filled = asyncio.Event()

    def put(self, record: Any) -> None:
        data = marshal.dumps(record)
        if self._in_memory > MEMORY_BYTES and self._write(data):
            self._records.append((len(data), self._file_end))
            self._file_end += len(data)
        else:
            self._records.append(data)
            self._in_memory += len(data)
        self._filled.set()

    async def take(self, seconds: float) -> list[Any]:
        """The oldest records, waiting that long for the first."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._filled.wait(), seconds)
        batch, size = [], 0
        while self._records and size < BATCH_BYTES:
            data = self._records.popleft()
            if isinstance(data, bytes):
                self._in_memory -= len(data)
            else:
                data = os.pread(self._file, *data)
            batch.append(marshal.loads(data))
            size += len(data)
        if not self._records:
            self._filled.clear()
            if self._file_end:
                os.ftruncate(self._file, 0)
                self._file_end = 0
        return batch

    def _write(self, data: bytes) -> bool:
        try:
            return os.pwrite(self._file, data, self._file_end) == len(data)
        except OSError:
            return False  # on a full disk, memory is still better than loss
