"""Telling the kernel's out-of-memory killer from any other SIGKILL."""

import contextlib
import re
from pathlib import Path


def oom_kills() -> int:
    """How many processes the kernel has killed for memory: in our control group, else on the machine."""
    for counter in _counters():
        with contextlib.suppress(OSError):
            if match := re.search(r"^oom_kill (\d+)", counter.read_text(), re.M):
                return int(match[1])
    return 0


def _counters() -> list[Path]:
    counters = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                counters.append(Path(f"/sys/fs/cgroup{group}/memory.events"))
    return [*counters, Path("/proc/vmstat")]
