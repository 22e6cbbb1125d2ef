"""A job under Slurm. Its run folder is on a disk that the login node shares with the batch node."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from ranklaunch.errors import InputError, LaunchError
from ranklaunch.spec.model import JobSpec
from ranklaunch.spec.secrets import secrets_of
from ranklaunch.store import copies, parts
from ranklaunch.store.run import LIVE_STATES, RunFolder
from ranklaunch.store.runs import runs_root
from ranklaunch.submit.copied import check_pulled
from ranklaunch.submit.handles import SubmittedRun
from ranklaunch.submit.order import Order
from ranklaunch.submit.slurm_script import batch_script, submission_environment
from ranklaunch.submit.tools import ToolFailed, run_tool

_ENDED = (
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "OUT_OF_MEMORY",
    "NODE_FAIL",
    "BOOT_FAIL",
    "DEADLINE",
    "PREEMPTED",
)
_QUEUE_SECONDS = 2.0  # between questions to the controller


class SlurmSubmission:
    def __init__(self, order: Order, nodes: int) -> None:
        self._order, self._nodes = order, nodes
        self._run = open_handle(f"slurm://{runs_root() / order.run_id}", runs_root() / order.run_id)

    def request(self) -> str:
        return self._run.script(self._order.spec, self._nodes, self._order.run_id)

    def send(self) -> SlurmRun:
        with self._order.remembered_in(self._run):
            self._run.enqueue(self.request(), self._order.spec)
        return self._run


class SlurmRun(SubmittedRun):
    _in_queue: tuple[float, str] = (-float("inf"), "")

    def script(self, spec: JobSpec, nodes: int, run_id: str) -> str:
        if "\n" in str(self.path) or "\\" in str(self.path):
            raise InputError(
                f"Slurm cannot write its output to {self.path!r}. Choose another LAUNCH_RUNS_DIR."
            )
        return batch_script(
            spec, nodes, run_id, self.path, self.driver_log, sys.executable, _fewest_cpus(spec)
        )

    def enqueue(self, script: str, spec: JobSpec) -> None:
        """Secrets travel in the job's environment, as all of the user's variables do."""
        env = submission_environment(os.environ, spec) | secrets_of(spec)
        self.remember(stop_requested=False, fruitless=0)
        try:
            job = run_tool(["sbatch", "--parsable"], script + "\n", env).strip().partition(";")[0]
        except ToolFailed as error:
            raise LaunchError(
                f"Slurm refused the job: {error}. Check slurm and resources in the spec."
            ) from None
        self.remember(job=job)
        self._in_queue = SlurmRun._in_queue

    def remembered(self) -> dict[str, Any]:
        """A copy of the folder must not take the original's job for its own."""
        facts = super().remembered()
        original = RunFolder(Path(facts.get("handle", self.handle).removeprefix("slurm://")))
        if original.is_run() and os.path.realpath(original.path) != os.path.realpath(self.path):
            facts.pop("job", None)
        return facts

    def status(self) -> dict[str, Any]:
        status, facts = super().status(), self.remembered()
        if status["state"] in ("stopped", "lost") and "job" in facts:  # or queued, or between two allocations
            in_queue = self._queue_state(facts["job"])
            status, facts = super().status(), self.remembered()
            has_not_begun = self.stored_status()["state"] == "pending"
            if status["state"] not in ("stopped", "lost"):
                pass
            elif in_queue and in_queue not in _ENDED:
                status |= {"state": "pending", "exit_code": None}
            elif has_not_begun and (facts["stop_requested"] or in_queue == "CANCELLED"):
                status = self.without_driver("stopped", known=status)
            elif has_not_begun and status["state"] == "lost" and in_queue:
                status = self.without_driver(
                    "failed", f"Slurm says {in_queue}. {self._last_output()}", status
                )
        return status | {"handle": self.handle, "slurm_job": facts.get("job")}

    def request(self, kind: str, text: str = "") -> str:
        if kind == "stop":
            self.remember(stop_requested=True)  # so that it is not requeued
            if super().status()["state"] not in LIVE_STATES and (job := self.remembered().get("job")):
                with contextlib.suppress(ToolFailed):  # it may just have left the queue
                    run_tool(["scancel", job])
        return super().request(kind, text)

    def is_worth_requeueing(self, fruitless_limit: int) -> bool:
        """Ask once for each allocation. A job that saves nothing would start from the bottom for ever."""
        facts, newest = self.remembered(), max(self.checkpoints.steps(), default=None)
        fruitless = facts.get("fruitless", 0) + 1 if newest == facts.get("requeued_at") else 0
        self.remember(fruitless=fruitless, requeued_at=newest)
        return bool(fruitless < fruitless_limit)

    def pull(self, folder: Path) -> None:
        records = parts.records(self.path)
        copies.refresh(
            folder,
            parts.EVERYTHING,
            lambda: copies.listing(self.path, parts.EVERYTHING),
            lambda name, target: shutil.copyfile(self.path / name, target),
        )
        copies.write_records(folder, records)
        check_pulled(RunFolder(folder))

    def _queue_state(self, job: str) -> str:
        """Empty once Slurm has forgotten the job."""
        if time.monotonic() - self._in_queue[0] > _QUEUE_SECONDS:
            try:
                state = run_tool(
                    ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}"]
                ).strip()
            except ToolFailed as error:
                # A controller that does not answer has not ended the job.
                state = "" if "Invalid job id" in str(error) else "UNKNOWN"
            except LaunchError:
                state = ""  # this machine sees the folder, and has no Slurm
            self._in_queue = time.monotonic(), state
        return self._in_queue[1]

    def _last_output(self) -> str:
        try:
            return "Its output ends: " + " | ".join(
                self.driver_log.read_text(errors="replace").splitlines()[-5:]
            )
        except OSError:
            return f"It wrote no output: is {self.path} on a disk that the nodes share?"


def _fewest_cpus(spec: JobSpec) -> float:
    """Of any node that the job may get. To ask for more could have it refused."""
    partition = [f"--partition={spec.slurm.partition}"] if spec.slurm.partition else []
    try:
        listed = run_tool(["sinfo", "--noheader", "--format=%c", *partition])
    except LaunchError:  # as for a dry run away from the cluster
        listed = ""
    return min(map(int, re.findall("[0-9]+", listed)), default=math.inf)


def open_handle(handle: str, folder: Path | None) -> SlurmRun:
    """The handle follows a folder that has moved."""
    run = (
        SlurmRun(folder, f"slurm://{folder}")
        if folder
        else SlurmRun(Path(handle.removeprefix("slurm://")), handle)
    )
    if folder is None and not run.is_run():
        raise InputError(
            f"{run.path} is no run folder. Use a Slurm handle on a machine that shares the cluster's disk."
        )
    return run
