"""The CPU and memory that a node's ranks use, from one pass over its processes."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

import psutil

from ranklaunch.wire.events import Usage


class ProcessMeter:
    def __init__(self) -> None:
        self._cpu_seconds: dict[psutil.Process, float] = {}
        self._parents: dict[int, int] = {}
        self._read_at = 0.0

    def read(self, pids: list[int]) -> dict[int, Usage]:
        """For each process that lives, with its descendants. CPU use is that since the last call."""
        children = self._children()
        before, self._cpu_seconds = self._cpu_seconds, {}
        then, self._read_at = self._read_at, time.monotonic()
        found: dict[int, Usage] = {}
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

    def _children(self) -> dict[int, list[int]]:
        """Only new processes are asked for their parents: a large machine has thousands of others."""
        known, self._parents = self._parents, {}
        children = defaultdict(list)
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                self._parents[pid] = known[pid] if pid in known else psutil.Process(pid).ppid()
                children[self._parents[pid]].append(pid)
        return children


def _family(pid: int, children: dict[int, list[int]]) -> Iterator[int]:
    yield pid
    for child in children.pop(pid, ()):  # a reused pid must not close a circle
        yield from _family(child, children)
