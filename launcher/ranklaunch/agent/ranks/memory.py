"""Telling the kernel's out-of-memory killer from any other SIGKILL."""

import contextlib
import re
from pathlib import Path


def oom_kills() -> int:
    """How many processes the kernel has killed for memory: in our control group, else on the machine."""
    counters = []
    with contextlib.suppress(OSError):
        groups = re.findall(r"^\d+::(.*)", Path("/proc/self/cgroup").read_text(), re.M)
        counters = [f"/sys/fs/cgroup{group}/memory.events" for group in groups]
    for counter in (*counters, "/proc/vmstat"):
        with contextlib.suppress(OSError):
            if match := re.search(r"^oom_kill (\d+)", Path(counter).read_text(), re.M):
                return int(match[1])
    return 0
