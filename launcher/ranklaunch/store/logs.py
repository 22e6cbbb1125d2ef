"""Raw log bytes for each attempt, rank and stream, with an index of when they came."""

from __future__ import annotations

import bisect
import contextlib
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ranklaunch.store.durable import append
from ranklaunch_worker.protocol import SCHEDULER as SCHEDULER

LONGEST_LINE = 1 << 20  # a longer one is read in pieces
_INDEX_ENTRY = struct.Struct("<Qd")  # where a chunk ends, and its time
_READ_BYTES = 1 << 18
_FILE_NAME = re.compile(r"(?:rank-(\d+)|scheduler)\.(stdout|stderr)")
_FOLDER_NAME = re.compile(r"attempt-(\d+)")


class Source(NamedTuple):
    attempt: int
    rank: int
    stream: str


class Block(NamedTuple):
    """Whole lines. Only the last of a stream, or a piece of an overlong line, lacks the newline."""

    time: float
    source: Source
    data: bytes


def append_chunk(root: Path, source: Source, when: float, data: bytes) -> None:
    path, index = _paths(root, source)
    try:
        end = append(path, data)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        end = append(path, data)
    append(index, _INDEX_ENTRY.pack(end, when))


def sources(root: Path) -> list[Source]:
    return sorted(
        Source(int(folder[1]), int(file[1] or SCHEDULER), file[2])
        for folder in _named(_FOLDER_NAME, root)
        for file in _named(_FILE_NAME, root / folder[0])
    )


class LogCursor:
    """Reads one stream on from where it stopped, holding neither the file nor much of it."""

    def __init__(self, root: Path, source: Source, start: int = 0) -> None:
        self._source = source
        self.path, self._index = _paths(root, source)
        self._entries_read = self._entries_before(start) if start else 0
        self._offset = start
        self._time = 0.0
        self._open = bytearray()  # grown in place: a progress bar adds to it thousands of times

    @property
    def open_line(self) -> bytes:
        return bytes(self._open)

    def blocks(self, complete: bool) -> Iterator[Block]:
        """`complete` says that nothing more will be written."""
        for end, when in self._chunks(complete):
            self._time = when
            while self._offset < end:
                with open(self.path, "rb") as file:
                    file.seek(self._offset)
                    data = file.read(min(end - self._offset, _READ_BYTES))
                if not data:
                    break
                self._offset += len(data)
                self._open += data
                cut = self._open.rfind(b"\n", -len(data)) + 1
                if cut or len(self._open) > LONGEST_LINE:
                    yield self._take(cut or len(self._open))

    def last_line(self) -> list[Block]:
        """What stands after the last newline, once the stream is complete."""
        return [self._take(len(self._open))] if self._open else []

    def _entries_before(self, offset: int) -> int:
        with contextlib.suppress(FileNotFoundError), open(self._index, "rb", buffering=0) as file:

            def end_of(number: int) -> int:
                return int(_INDEX_ENTRY.unpack(os.pread(file.fileno(), size, number * size))[0])

            size = _INDEX_ENTRY.size
            return max(
                0, bisect.bisect(range(os.fstat(file.fileno()).st_size // size), offset, key=end_of) - 1
            )
        return 0

    def _take(self, size: int) -> Block:
        data = bytes(self._open[:size])
        del self._open[:size]
        return Block(self._time, self._source, data)

    def _chunks(self, complete: bool) -> Iterator[tuple[int, float]]:
        while entries := self._next_entries():
            for entry in entries:
                yield entry
                self._entries_read += 1  # only now, so that a reader that was interrupted skips nothing
        if complete:  # a driver that died may have written bytes and not their entry
            info = os.stat(self.path)
            yield info.st_size, self._time or info.st_mtime

    def _next_entries(self) -> list[tuple[int, float]]:
        with contextlib.suppress(FileNotFoundError), open(self._index, "rb", buffering=0) as file:
            file.seek(self._entries_read * _INDEX_ENTRY.size)
            data = file.read(512 * _INDEX_ENTRY.size)
            return list(_INDEX_ENTRY.iter_unpack(data[: len(data) - len(data) % _INDEX_ENTRY.size]))
        return []


def start_of_line(path: str, offset: int) -> int:
    """The first that begins at or after the offset; the offset itself within an overlong one."""
    with open(path, "rb", buffering=0) as file:
        return offset and offset + max(0, os.pread(file.fileno(), _READ_BYTES, offset - 1).find(b"\n"))


def _named(pattern: re.Pattern[str], folder: Path) -> list[re.Match[str]]:
    try:
        return list(filter(None, map(pattern.fullmatch, os.listdir(folder))))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _paths(root: Path, source: Source) -> tuple[str, str]:
    """Of the bytes, and of their index."""
    role = "scheduler" if source.rank == SCHEDULER else f"rank-{source.rank}"
    path = f"{root}/attempt-{source.attempt}/{role}.{source.stream}"
    return path, f"{path}.index"
