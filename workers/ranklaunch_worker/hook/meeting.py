"""Sparing a rank the long pauses with which a framework waits for its peers."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import time
from collections.abc import Iterator
from types import ModuleType

from ranklaunch_worker import protocol, session

_SCHEDULER_SECONDS = 30


@contextlib.contextmanager
def hurried() -> Iterator[None]:
    with contextlib.suppress(KeyError, ValueError):
        if os.environ["MS_ROLE"] == "MS_WORKER":
            _await_scheduler(os.environ["MS_SCHED_HOST"], int(os.environ["MS_SCHED_PORT"]))
    with contextlib.ExitStack() as undo:
        # Not with cards: their vendors' code runs in `init()` too, and we could not try it.
        if (
            os.environ.get("LAUNCH_DEVICE") == "cpu"
            and signal.getsignal(protocol.WAKE_SIGNAL) == signal.SIG_DFL
        ):
            with contextlib.suppress(ValueError, OSError):  # not in the main thread
                signal.signal(protocol.WAKE_SIGNAL, lambda *_: None)
                undo.callback(signal.signal, protocol.WAKE_SIGNAL, signal.SIG_DFL)
                signal.siginterrupt(protocol.WAKE_SIGNAL, False)
                session.send("wakeable")
        yield


def warn_if_renumbered(communication: ModuleType) -> None:
    """The scheduler of MindSpore 2.0 numbers the ranks as they arrive."""
    if os.environ.get("MS_ROLE") == "MS_WORKER" and str(communication.get_rank()) != os.environ["RANK_ID"]:
        session.warn(
            "get_rank() differs from RANK_ID, since this MindSpore numbers the ranks as they arrive. For the "
            "same data on each rank after a restart, shard by the variable RANK_ID, or upgrade MindSpore."
        )


def await_torchs_store() -> None:
    """Briefly, since the script may meet its peers in another way."""
    if os.environ.get("RANK", "0") != "0" and "MASTER_PORT" in os.environ:
        _await_scheduler(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), seconds=2)


def _await_scheduler(host: str, port: int, seconds: float = _SCHEDULER_SECONDS) -> None:
    """A rank that calls too early enters a loop of reconnecting, which under load can take many turns."""
    deadline = time.monotonic() + seconds
    pause = protocol.POLL_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
            return
        time.sleep(pause := min(pause * 1.5, 0.25))
