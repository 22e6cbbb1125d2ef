"""Keeping the nodes' leases while the driver's loop stands still, as it does on a stalled network disk.

Nothing piles up in the driver meanwhile: the ranks train on, and their news waits on the nodes.
"""

import asyncio
import threading
import time
from collections.abc import Callable

from ranklaunch.wire.requests import HoldLease

LEASE = HoldLease(seconds=10)  # for agents on other nodes than the driver's
_STALL_SECONDS = 2
_LONGEST_STALL_SECONDS = 600  # a driver that never comes back must not hold the cards for ever


async def bridge_stalls(renew_leases: Callable[[], None]) -> None:
    """Until it is cancelled. `renew_leases` is called from another thread."""
    awake, done = time.monotonic(), threading.Event()

    def watch() -> None:
        while not done.wait(1):
            if _STALL_SECONDS < time.monotonic() - awake < _LONGEST_STALL_SECONDS:
                renew_leases()

    threading.Thread(target=watch, daemon=True).start()
    try:
        while True:
            await asyncio.sleep(1)
            awake = time.monotonic()
    finally:
        done.set()
