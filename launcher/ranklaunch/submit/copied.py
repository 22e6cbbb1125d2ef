"""A run on another machine, read through a local copy of the parts that a command needs."""

from __future__ import annotations

import abc
import atexit
import shutil
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ranklaunch.errors import LaunchError
from ranklaunch.store import copies, parts
from ranklaunch.store.run import LIVE_STATES, RunFolder
from ranklaunch.store.runs import submitted_root
from ranklaunch.submit.handles import SubmittedRun

_FRESH_SECONDS = 2.0


class CopiedRun(SubmittedRun):
    def __init__(self, handle: str, folder: Path | None) -> None:
        """The copy is kept for a job that was submitted from here, and is temporary for any other."""
        self.run_id = handle.rpartition("/")[2]
        super().__init__(folder or submitted_root() / self.run_id, handle)
        if folder is None and self.remembered().get("handle") != handle:
            temporary = Path(tempfile.mkdtemp(prefix="ranklaunch-"))
            atexit.register(shutil.rmtree, temporary, ignore_errors=True)
            super().__init__(temporary, handle)
        self._status: dict[str, Any] | None = None
        self._fetched_at = 0.0

    @abc.abstractmethod
    def copy_into(self, folder: Path, wanted: Collection[str]) -> dict[str, Any]:
        """Bring the folder's records and those parts up to date, and return the run's status."""

    def status(self) -> dict[str, Any]:
        is_stale = time.monotonic() - self._fetched_at > _FRESH_SECONDS
        if self._status is None or (self._status["state"] in LIVE_STATES and is_stale):
            self._status = self.copy_into(self.path, self.wanted) | {"handle": self.handle}
            self._fetched_at = time.monotonic()
            self.remember(last_status=self._status)
        return self._status

    def forget_status(self) -> None:
        self._status = None

    def pull(self, folder: Path) -> None:
        self.copy_into(folder, parts.EVERYTHING)
        check_pulled(RunFolder(folder))


def check_pulled(run: RunFolder) -> None:
    if not run.is_run():
        raise LaunchError("the job has not started, so there is nothing to pull yet. See `launch status`.")
    (run.path / copies.VERSIONS_FILE).unlink(missing_ok=True)  # nothing refreshes this copy
    for step in run.checkpoints.steps():
        if isinstance(run.checkpoints.examine(step), str):
            run.checkpoints.quarantine(step)
