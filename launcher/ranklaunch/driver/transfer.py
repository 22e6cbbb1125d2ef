"""Files between the driver and a node, in chunks, a few at a time."""

import asyncio
import contextlib
import ctypes
import hashlib
import os
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from ranklaunch.background import every
from ranklaunch.errors import LaunchError
from ranklaunch.files import FileEntry
from ranklaunch.store import durable
from ranklaunch.wire import requests as rq
from ranklaunch.wire.messages import AgentPeer

CHUNK_BYTES = 8 << 20
IN_FLIGHT = 4
_SMALL_BYTES, _MANY = 256 << 10, 32


async def fetch(agent: AgentPeer, entry: FileEntry, target: Path) -> None:
    """When this returns, the file is on the disk and matches the hash taken on the node."""
    digest = hashlib.sha256()

    def read(offset: int) -> Awaitable[bytes]:
        return agent.ask(rq.Read(entry["source"], offset, min(CHUNK_BYTES, entry["size"] - offset)))

    target.parent.mkdir(parents=True, exist_ok=True)
    with open(target, "wb") as file:
        if entry["size"] > CHUNK_BYTES:
            await asyncio.to_thread(_allocate, file, entry["size"])
        async with contextlib.aclosing(_in_order(read, entry["size"])) as chunks:
            async for data in chunks:
                await every(
                    [asyncio.to_thread(digest.update, data), asyncio.to_thread(_write_through, file, data)]
                )
        await asyncio.to_thread(os.fsync, file.fileno())
    _check(agent, entry, digest.hexdigest())


async def fetch_all(agent: AgentPeer, wanted: Sequence[tuple[FileEntry, Path]]) -> None:
    """Many small files travel together, and share one wait for the disk."""
    small = [pair for pair in wanted if pair[0]["size"] <= _SMALL_BYTES]
    small = small if len(small) >= _MANY else []

    def write(batch: Sequence[tuple[FileEntry, Path]], contents: list[bytes]) -> None:
        for folder in {target.parent for _, target in batch}:
            folder.mkdir(parents=True, exist_ok=True)
        for (entry, target), data in zip(batch, contents, strict=True):
            _check(agent, entry, hashlib.sha256(data).hexdigest())
            target.write_bytes(data)

    per_batch = min(1000, CHUNK_BYTES // max([1, *(entry["size"] for entry, _ in small)]))
    for batch in (small[start : start + per_batch] for start in range(0, len(small), per_batch)):
        contents = await agent.ask(rq.ReadWhole([(entry["source"], entry["size"]) for entry, _ in batch]))
        await asyncio.to_thread(write, batch, contents)
    if small:
        await asyncio.to_thread(durable.sync_its_disk, small[0][1])
    for entry, target in wanted:
        if entry["size"] > _SMALL_BYTES or not small:
            await fetch(agent, entry, target)


def _check(agent: AgentPeer, entry: FileEntry, sha256: str) -> None:
    if sha256 != entry["sha256"]:
        raise LaunchError(
            f"{entry['name']} on {agent.host} changed after it was handed over. "
            "Let the script finish writing first: an asynchronous save must be waited for."
        )


async def send(agent: AgentPeer, source: BinaryIO, target: str) -> None:
    async def send_chunk(offset: int) -> None:
        data = await asyncio.to_thread(os.pread, source.fileno(), CHUNK_BYTES, offset)
        await agent.ask(rq.Write(target, offset, data))

    async for _ in _in_order(send_chunk, os.fstat(source.fileno()).st_size):
        pass


def _allocate(file: BinaryIO, size: int) -> None:
    """Writes are quicker into allocated blocks. A failure is for them to report.

    Not `os.posix_fallocate`, which writes to every block where the file system cannot allocate, as on NFS 3.
    """
    ctypes.CDLL(None).fallocate(file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(size))


def _write_through(file: BinaryIO, data: bytes) -> None:
    """The disk starts on it at once: the last fsync is short, and the page cache keeps the data set."""
    file.write(data)
    file.flush()
    if file.tell() >= CHUNK_BYTES:
        with contextlib.suppress(OSError):  # only advice
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def _in_order(move_chunk: Callable[[int], Awaitable[Any]], size: int) -> AsyncGenerator[Any, None]:
    moving: deque[asyncio.Future[Any]] = deque()
    try:
        for offset in range(0, max(size, 1), CHUNK_BYTES):
            moving.append(asyncio.ensure_future(move_chunk(offset)))
            if len(moving) == IN_FLIGHT:
                yield await moving.popleft()
        while moving:
            yield await moving.popleft()
    finally:
        for chunk in moving:
            chunk.cancel()
        await asyncio.gather(*moving, return_exceptions=True)
