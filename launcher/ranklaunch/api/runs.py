"""Runs as a Python program sees them.

Their drivers are always processes of their own, so the caller keeps its signals, its event loop and its
environment, and never imports Ray.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ranklaunch.api.specs import Spec, as_overrides, path_text
from ranklaunch.errors import InputError, LaunchError
from ranklaunch.store.checkpoints import Checkpoint
from ranklaunch.store.run import RunFolder, reading
from ranklaunch.store.runs import all_runs
from ranklaunch.submit import handles
from ranklaunch.submit.copied import CopiedRun
from ranklaunch.views import report
from ranklaunch.views.logs import LogReader, Selection
from ranklaunch.views.terminal import displayed_lines

if TYPE_CHECKING:
    from ranklaunch.api.jobs import Job

PathLike = str | os.PathLike[str]
_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 60
_log = logging.getLogger("ranklaunch")


class Run:
    """A run, live or ended. It comes from `start`, `run`, `open_run` or `list_runs`."""

    def __init__(self, folder: RunFolder) -> None:
        self._found = folder

    @functools.cached_property
    def id(self) -> str:
        """As `launch ls` shows it."""
        return str((self._found.record() if self._found.is_run() else self.status())["id"])

    @property
    def path(self) -> Path:
        """Its folder; of a run on another machine, the local copy of what has been read."""
        return self._found.path

    def status(self) -> dict[str, Any]:
        """What `launch status --json` prints."""
        return self._folder.status()

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Its status, once it has ended or the seconds have passed. An interrupt only ends the waiting."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while self._is_busy() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return self.status()

    def stop(self) -> dict[str, Any]:
        """Stop it cleanly, and return its last status. A run that has ended stays as it is."""
        folder = self._folder
        if folder.is_live():
            request = folder.requests / _request_stop(folder)
            self.wait(_ANSWER_SECONDS)
            if self._is_busy() and request.exists():
                raise LaunchError(
                    f"the driver has not taken the request in {_ANSWER_SECONDS} s. Is it suspended?"
                )
        return self.wait()

    def resume(
        self,
        changes: Mapping[str, Any] | None = None,
        *,
        address: str | None = None,
        hosts: Sequence[str] | None = None,
        hosts_python: str | None = None,
        start_over: bool = False,
    ) -> Run:
        """Go on from the newest whole checkpoint, in the background. Returns the run to wait for.

        A run whose checkpoints are gone is refused, unless `start_over` is set.
        """
        from ranklaunch.api import clusters

        overrides = as_overrides(changes or {})
        job = clusters.job_to_resume(
            self._folder, overrides, _log.warning, address, hosts, hosts_python, start_over
        )
        if job:
            return _detached(job)
        clusters.resubmit(self._folder, overrides, start_over)
        return self

    def metrics(self, name: str | None = None) -> list[dict[str, Any]]:
        """Every point of every rank and attempt: `attempt`, `rank`, `step`, `time`, `name` and `value`."""
        return list(self.iter_metrics(name))

    def iter_metrics(self, name: str | None = None) -> Iterator[dict[str, Any]]:
        """As `metrics`, but one at a time, so that they need not fit in memory."""
        points = (point for point in self._with("metrics").metrics() if name in (None, point["name"]))
        return (point | {"value": float(point["value"])} for point in points)

    def curve(self, name: str) -> dict[int, float]:
        """The ranks' mean by step. A later attempt replaces the steps that it goes back on."""
        from ranklaunch.views.metrics import curves

        by_attempt = itertools.groupby(self._with("metrics").metrics(), lambda point: point["attempt"])
        # Each attempt's first point, whatever its name, tells how far that goes back.
        own = (p for _, points in by_attempt for n, p in enumerate(points) if n == 0 or p["name"] == name)
        return curves(own).get(name, {})

    def logs(self, rank: int | None = None) -> list[dict[str, Any]]:
        """The lines in the order of time: `attempt`, `rank`, `stream`, `time` and `text`."""
        return list(self.iter_logs(rank))

    def iter_logs(self, rank: int | None = None) -> Iterator[dict[str, Any]]:
        """As `logs`, but one at a time."""
        reader = LogReader(self._with("logs"), Selection(None if rank is None else [rank]))
        with reading(self.path):
            yield from (
                block.source._asdict() | {"time": block.time, "text": text}
                for block in reader.new_blocks(to_the_end=not self._folder.is_live())
                for text in displayed_lines(block.data)
            )

    def checkpoint(self, *, best: bool = False) -> Path:
        """The folder of the newest whole checkpoint, or of the best by `checkpoints.best`."""
        return whole_checkpoint(self._with("checkpoints"), best, _log.warning).folder

    def __repr__(self) -> str:
        return f"<Run {getattr(self._found, 'handle', self.path)}>"

    @functools.cached_property
    def _folder(self) -> RunFolder:
        """Late, so that listing the runs asks no cluster."""
        is_open = isinstance(self._found, handles.SubmittedRun)
        return self._found if is_open else handles.with_handle(self._found)

    def _with(self, *parts: str) -> RunFolder:
        """The folder, with these parts brought up to date if it is a copy."""
        folder = self._folder
        if isinstance(folder, CopiedRun):
            folder.wanted = parts
            folder.forget_status()
            try:
                folder.status()
            finally:
                folder.wanted = ()
        return folder

    def _is_busy(self) -> bool:
        """A driver that has written the outcome may still be completing the mirror."""
        folder = self._folder
        return folder.is_live() or (folder.is_run() and folder.has_driver())


def start(
    spec: Spec | PathLike,
    *,
    run_dir: PathLike | None = None,
    address: str | None = None,
    hosts: Sequence[str] | None = None,
    hosts_python: str | None = None,
) -> Run:
    """Start a job and return at once, like `launch SPEC --detach`. The job outlives this process."""
    return _detached(_new_job(spec, run_dir, address, hosts, hosts_python))


def run(
    spec: Spec | PathLike,
    *,
    run_dir: PathLike | None = None,
    address: str | None = None,
    hosts: Sequence[str] | None = None,
    hosts_python: str | None = None,
) -> Run:
    """Start a job and wait for its end, whatever that is. An interrupt stops it cleanly, and is raised."""
    job = _new_job(spec, run_dir, address, hosts, hosts_python)
    started = Run(job.writer.run)
    try:
        _detached(job).wait()
    except KeyboardInterrupt:
        _log.warning("stopping %s; interrupt again to let it stop in the background", started.id)
        started.stop()
        raise
    return started


def open_run(reference: PathLike | None = None) -> Run:
    """By folder, id, unique prefix, handle or mirror's URL; without one, the newest."""
    return Run(handles.open_run(None if reference is None else path_text(reference)))


def list_runs() -> list[Run]:
    """Those in LAUNCH_RUNS_DIR, oldest first."""
    return [Run(folder) for folder in all_runs()]


def write_report(runs: Run | Iterable[Run], path: PathLike) -> Path:
    """One self-contained HTML page, which compares the runs if there are several."""
    chosen = [runs] if isinstance(runs, Run) else list(runs)
    if not chosen or not all(isinstance(one, Run) for one in chosen):
        raise InputError("a report needs one or more runs, as `open_run` and `list_runs` give them.")
    return report.write([one._with(*report.PARTS) for one in chosen], Path(path_text(path)))


def whole_checkpoint(run: RunFolder, best: bool, warn: Callable[[str], None]) -> Checkpoint:
    best_step = run.status()["best_step"]
    if best and best_step is None:
        raise LaunchError(
            "no checkpoint has a score. Name a metric that the job reports in checkpoints.best."
        )
    for step in [best_step] if best else reversed(run.checkpoints.steps()):
        if isinstance(found := run.checkpoints.examine(step), Checkpoint):
            return found
        warn(f"warning: the checkpoint of step {step} is damaged ({found})")
    if best:
        raise LaunchError("the best checkpoint is not whole. Leave out --best for the newest that is.")
    raise LaunchError(
        "the run has no whole checkpoint. Scripts hand them in with job.checkpoint or checkpoints.watch."
    )


def _request_stop(folder: RunFolder) -> str:
    """A disk that is full must not keep a job from being ended."""
    try:
        return folder.request("stop")
    except LaunchError:
        with contextlib.suppress(OSError):
            pid = 0 if isinstance(folder, CopiedRun) else folder.stored_status()["driver"]["pid"]
            held = (os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir())
            if os.path.realpath(folder.lock_file) in held:  # so it is the driver, and on this machine
                os.kill(pid, signal.SIGTERM)
                return "signalled"
        raise


def _new_job(
    spec: Spec | PathLike,
    run_dir: PathLike | None,
    address: str | None,
    hosts: Sequence[str] | None,
    hosts_python: str | None,
) -> Job:
    from ranklaunch.api.jobs import new_job
    from ranklaunch.api.targets import fitted_to, named_target

    if isinstance(spec, (str, os.PathLike)):
        spec = Spec.load(spec)
    elif not isinstance(spec, Spec):
        raise InputError(f"expected a Spec or a spec file, not a {type(spec).__name__}. Use Spec(fields).")
    folder = None if run_dir is None else Path(path_text(run_dir))
    target = named_target(address, hosts, hosts_python)
    if target and target.runs_everywhere:
        raise InputError(
            "the platform runs this program on several nodes, which only the command `launch` can join. "
            'Use that, or address="local" for this node alone.'
        )
    job = fitted_to(target, spec._job) if target else spec._job
    return new_job(job, target, spec._overrides, folder, None if spec._is_built else spec._path)


def _detached(job: Job) -> Run:
    for warning in job.warnings:
        _log.warning(warning)
    job.detach()
    return Run(job.writer.run)
