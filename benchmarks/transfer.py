"""A checkpoint's way from a node into the run folder, against a plain Ray transfer of the same file.

Ours is all that follows a rank's save: the node's hash, the transfer from the node's agent, the driver's
hash, fsync, and the manifest's commit. The baseline is an actor on the same private Ray that reads the file
in chunks of 8 MiB, four in flight, for a driver that drops them. Since that leaves the disk out, a second
baseline writes them and calls fsync, still without a hash. One round before the samples warms all three.
"""

from __future__ import annotations

import asyncio
import itertools
import os
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.apart import in_fresh_process
from benchmarks.rows import Row, alternate
from ranklaunch.cluster.interface import Target
from ranklaunch.cluster.ray_cluster import RayCluster
from ranklaunch.control.events import Commit
from ranklaunch.driver.collector import Collector
from ranklaunch.driver.polling import Listener
from ranklaunch.driver.recorder import Recorder
from ranklaunch.driver.worker_group import WorkerGroup
from ranklaunch.files import describe_folder
from ranklaunch.spec.loading import load_spec
from ranklaunch.store.writer import RunWriter
from ranklaunch.wire.events import CheckpointStaged

_MEGABYTES = 200
_CHUNK_BYTES, _IN_FLIGHT = 8 << 20, 4
_SPEC = "{run: 'true', framework: none, resources: {device: cpu}, checkpoints: {keep: 1000}}"


def measure(folder: Path, rounds: int) -> list[Row]:
    ours, dropped, stored = (
        [_MEGABYTES / s for s in side] for side in in_fresh_process(_samples, folder, rounds)
    )
    return [
        Row(
            "checkpoint transfer, hashing and fsync included",
            "MB/s",
            ours,
            "plain Ray",
            dropped,
            at_least=0.6,
        ),
        Row("the same", "MB/s", ours, "plain Ray into a file, with fsync", stored),
    ]


def _samples(folder: Path, rounds: int) -> list[list[float]]:
    weights = folder / "saved" / "model.ckpt"
    weights.parent.mkdir()
    with open(weights, "wb") as file:
        file.write(os.urandom(_MEGABYTES * 10**6))
        os.fsync(file.fileno())
    (folder / "job.yaml").write_text(_SPEC)
    spec = load_spec(folder / "job.yaml", [])
    writer = RunWriter.create(spec.name, _SPEC, [], folder / "run")
    collector = Collector(spec, 1, Recorder(spec, writer, lambda failure: None))
    cluster, steps = RayCluster(Target()), itertools.count(1)
    group = WorkerGroup(spec, cluster, Listener())

    async def ours() -> float:
        began, step = time.perf_counter(), next(steps)
        staged = CheckpointStaged(1, 0, step, str(weights.parent), describe_folder(weights.parent))
        await collector.receive(group.agents[0], staged)
        await collector.commit(Commit(step))
        seconds = time.perf_counter() - began
        if isinstance(damage := writer.run.checkpoints.examine(step), str):
            raise RuntimeError(f"the stored checkpoint is damaged: {damage}")
        return seconds

    run = asyncio.new_event_loop().run_until_complete
    try:
        run(group.assemble())
        reader = _plain_reader()
        contenders = (
            lambda: run(ours()),
            lambda: _seconds_to_drop(reader, weights),
            lambda: _seconds_to_store(reader, weights, folder / f"copy-{next(steps)}"),
        )
        alternate(1, *contenders)
        return alternate(rounds, *contenders)
    finally:
        run(group.release())
        run(cluster.close())


def _plain_reader() -> Any:
    import ray

    class Reader:
        def read(self, path: str, offset: int, size: int) -> Any:
            # Through shared memory, as with Ray's defaults, which the private Ray changes.
            with open(path, "rb") as file:
                return ray.put(os.pread(file.fileno(), size, offset))

    return ray.remote(Reader).options(num_cpus=0).remote()


def _seconds_to_drop(reader: Any, path: Path) -> float:
    began = time.perf_counter()
    deque(_chunks(reader, path), maxlen=0)
    return time.perf_counter() - began


def _seconds_to_store(reader: Any, path: Path, target: Path) -> float:
    began = time.perf_counter()
    with open(target, "wb") as file:
        file.writelines(_chunks(reader, path))
        file.flush()
        os.fsync(file.fileno())
    return time.perf_counter() - began


def _chunks(reader: Any, path: Path) -> Iterator[bytes]:
    import ray

    moving: deque[Any] = deque()
    for offset in range(0, path.stat().st_size, _CHUNK_BYTES):
        moving.append(reader.read.remote(str(path), offset, _CHUNK_BYTES))
        if len(moving) == _IN_FLIGHT:
            yield ray.get(ray.get(moving.popleft()))
    while moving:
        yield ray.get(ray.get(moving.popleft()))
