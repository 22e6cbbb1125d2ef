"""A run as its mirror in an object store shows it."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import psutil

from ranklaunch.errors import InputError
from ranklaunch.store import mirror
from ranklaunch.store.objects import Location
from ranklaunch.store.run import LIVE_STATES, STALE_HEARTBEAT_SECONDS, RunFolder
from ranklaunch.submit.copied import CopiedRun


class MirroredRun(CopiedRun):
    def copy_into(self, folder: Path, wanted: Collection[str]) -> dict[str, Any]:
        return copy_from_mirror(self.handle, folder, wanted)

    def request(self, kind: str, text: str = "") -> str:
        raise InputError(
            f"{self.handle} is only the run's mirror. Use its handle, or its folder where it runs."
        )


def open_handle(handle: str, folder: Path | None) -> MirroredRun:
    return MirroredRun(handle, folder)


def copy_from_mirror(url: str, folder: Path, wanted: Collection[str]) -> dict[str, Any]:
    location = Location(url, os.environ)
    location.check_exists()
    with location.explained("read"):
        if not location.fs.exists(f"{location.path}/run.json"):
            inside = ", ".join(
                os.path.basename(path) for path in location.fs.ls(location.path, detail=False)[-10:]
            )
            raise InputError(f"{url} is no run's mirror. Add the run's id; it holds {inside or 'nothing'}.")
    steps = mirror.download(location, folder, wanted)
    copy = RunFolder(folder)
    stored = copy.stored_status()
    checkpoints = [{"step": step, "path": f"{url}/checkpoints/{step}"} for step in steps]
    state = "lost" if stored["state"] in LIVE_STATES and not driver_may_live(stored) else stored["state"]
    return copy.status() | {"state": state, "path": url, "checkpoints": checkpoints}


def driver_may_live(status: dict[str, Any]) -> bool:
    if status["driver"]["host"] == socket.gethostname() and not psutil.pid_exists(status["driver"]["pid"]):
        return False
    return bool(time.time() - status["heartbeat"] < STALE_HEARTBEAT_SECONDS)
