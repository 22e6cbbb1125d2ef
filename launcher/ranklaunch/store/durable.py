"""Writing files so that a crash leaves the old state or the new, and reading what a crash left."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_BATCH_BYTES = 1 << 16


def replace_file(path: Path, text: str, sync: bool = True) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(draft, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_its_disk(path: Path) -> None:
    """For thousands of files, this is far quicker than `sync` on each."""
    with open(path, "rb") as file:
        if ctypes.CDLL(None, use_errno=True).syncfs(file.fileno()):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        sync(Path(target))


def append(path: Path | str, data: bytes) -> int:
    """Returns the file's new size."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)  # `open` takes twice as long
    try:
        while data:
            data = data[os.write(descriptor, data) :]
        return os.lseek(descriptor, 0, os.SEEK_CUR)
    finally:
        os.close(descriptor)


class JsonLines:
    """Reads on from where it stopped. A last line without its end is still being written, or torn."""

    def __init__(self, path: Path, is_whole: Callable[[dict[str, Any]], bool], offset: int = 0) -> None:
        self._path, self._is_whole = path, is_whole
        self._offset = offset

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if not self._path.exists():
            return
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            is_open_ended = False
            while not is_open_ended and (lines := file.readlines(_BATCH_BYTES)):
                if is_open_ended := not lines[-1].endswith(b"\n"):
                    lines.pop()
                for line, record in zip(lines, _parsed(lines), strict=True):
                    self._offset += len(line)
                    if isinstance(record, dict) and self._is_whole(record):
                        yield record


def _parsed(lines: list[bytes]) -> list[object]:
    """None for a damaged line. Parsing many lines as one array is several times quicker than one by one."""
    with contextlib.suppress(ValueError, RecursionError):
        records: list[object] = json.loads(b"[%b]" % b",".join(lines))
        if len(records) == len(lines):
            return records
    return [None] if len(lines) == 1 else [record for line in lines for record in _parsed([line])]
