"""From what a user calls a run to an object that reads like a local run folder."""

from __future__ import annotations

import abc
import importlib
import json
import signal
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ranklaunch.errors import InputError, LaunchError
from ranklaunch.store.durable import replace_file
from ranklaunch.store.run import BLANK_CAUSE, FIRST_STATUS, LIVE_STATES, RunFolder
from ranklaunch.store.runs import find_run

# By a handle's scheme: the module whose `open_handle` knows it. Imported late, to keep local commands quick.
_MODULES = {"http": "ray_jobs", "https": "ray_jobs", "slurm": "slurm", "k8s": "kuberay"}
_MODULES |= dict.fromkeys(("s3", "obs", "file"), "mirrored")


class SubmittedRun(RunFolder, abc.ABC):
    """A run whose driver is elsewhere. `status` also brings the `wanted` parts of its folder up to date."""

    def __init__(self, path: Path, handle: str) -> None:
        super().__init__(path)
        self.handle = handle
        self.wanted: Collection[str] = ()

    @abc.abstractmethod
    def pull(self, folder: Path) -> None: ...

    def without_driver(
        self, state: str, message: str = "", known: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """The status of a job that the cluster has not run."""
        if known is None:
            run_id = self.handle.rpartition("/")[2]
            blank = {"id": run_id, "name": run_id, "created": time.time(), "overrides": [], "heartbeat": 0}
            known = RunFolder.status(self) if self.is_run() else FIRST_STATUS | blank | {"checkpoints": []}
        cause = BLANK_CAUSE | {"kind": "submission", "message": message} if state == "failed" else None
        exit_code = {"failed": 1, "stopped": 128 + signal.SIGTERM}.get(state)
        return known | {"state": state, "exit_code": exit_code, "cause": cause, "path": self.handle}

    def remember(self, **facts: Any) -> None:
        replace_file(self.submission_file, json.dumps(self.remembered() | {"handle": self.handle} | facts))

    def remembered(self) -> dict[str, Any]:
        return _submission(self)


def open_run(reference: str | None, wanted: Collection[str] = ()) -> RunFolder:
    run = (
        _by_handle(reference, None) if reference and "://" in reference else with_handle(find_run(reference))
    )
    if isinstance(run, SubmittedRun):
        run.wanted = wanted
        run.status()
    return run


def with_handle(run: RunFolder) -> RunFolder:
    """The run itself, unless its folder belongs to a submitted job."""
    handle = _submission(run).get("handle")
    return _by_handle(handle, run.path) if handle else run


def listed_status(folder: RunFolder) -> dict[str, Any]:
    """A cluster is asked only about a job that was live when last seen, and need not answer."""
    facts = _submission(folder)
    last: dict[str, Any] | None = facts.get("last_status")
    if last and last["state"] not in LIVE_STATES:
        return last
    try:
        return with_handle(folder).status()
    except LaunchError as error:
        if "handle" not in facts:
            raise
        print(f"launch: {facts['handle']} is shown as last seen: {error}", file=sys.stderr)
        return last or folder.status() | {"state": "pending", "handle": facts["handle"]}


def _by_handle(handle: str, folder: Path | None) -> SubmittedRun:
    module = _MODULES.get(handle.partition("://")[0])
    if module is None:
        raise InputError(f"{handle} is no handle. Give the last line that `launch submit` printed.")
    run: SubmittedRun = importlib.import_module(f"ranklaunch.submit.{module}").open_handle(
        handle.rstrip("/"), folder
    )
    return run


def _submission(run: RunFolder) -> dict[str, Any]:
    try:
        facts = json.loads(run.submission_file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return facts if isinstance(facts, dict) and isinstance(facts.get("handle"), str) else {}
