"""Cutting short the 3 s that MindSpore's `init()` sleeps when a peer's address is not there at first look.

Some rank is always first, so every start has this pause. A signal ends it, and MindSpore looks again.
It has to come from outside, since `init()` holds the GIL.
"""

import asyncio
import contextlib
import os
import re
import time
from pathlib import Path

from ranklaunch_worker import protocol

_LONG_SLEEP = 0.55  # its other pauses last half a second
_MOST_WAKES = 6  # each uses up one of MindSpore's 19 looks


async def wake_from_long_sleeps(pid: int) -> None:
    """To be cancelled once the process has joined."""
    wakes, seen, since = 0, None, time.monotonic()
    with contextlib.suppress(OSError):
        while wakes < _MOST_WAKES:
            sleep = _current_sleep(pid)
            if sleep is None or sleep != seen:
                seen, since = sleep, time.monotonic()
            elif time.monotonic() - since > _LONG_SLEEP:
                os.kill(pid, protocol.WAKE_SIGNAL)
                wakes, seen = wakes + 1, None
            await asyncio.sleep(0.03)


def _current_sleep(pid: int) -> str | None:
    """What tells one sleep of the main thread from the next: how often it has given up the CPU."""
    if "nanosleep" not in Path(f"/proc/{pid}/wchan").read_text():
        return None
    switches = re.search(r"^voluntary_ctxt_switches:.*", Path(f"/proc/{pid}/status").read_text(), re.M)
    return switches[0] if switches else None
