"""The CPU and memory that a node's ranks use, from one pass over its processes."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

import psutil


class ProcessMeter:
    def __init__(self) -> None:
        self._cpu_seconds: dict[psutil.Process, float] = {}
        self._read_at = 0.0

    def read(self, pids: list[int]) -> dict[int, dict[str, float | None]]:
        """For each process that lives, with its descendants. CPU use is that since the last call."""
        children = defaultdict(list)
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                children[process.ppid()].append(process.pid)
        before, self._cpu_seconds = self._cpu_seconds, {}
        then, self._read_at = self._read_at, time.monotonic()
        found: dict[int, dict[str, float | None]] = {}
        for pid in pids:
            spent, memory = [], 0
            for member in _family(pid, children):
                with contextlib.suppress(psutil.Error):
                    process = psutil.Process(member)
                    times = process.cpu_times()
                    memory += process.memory_info().rss
                    self._cpu_seconds[process] = times.user + times.system
                    if process in before:
                        spent.append(self._cpu_seconds[process] - before[process])
            if memory:
                percent = round(100 * sum(spent) / (self._read_at - then)) if spent else None
                found[pid] = {"cpu_percent": percent, "memory_bytes": memory}
        return found


def _family(pid: int, children: Mapping[int, list[int]]) -> Iterator[int]:
    yield pid
    for child in children.get(pid, ()):
        yield from _family(child, children)
