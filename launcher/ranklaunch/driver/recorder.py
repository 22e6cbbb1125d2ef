"""Keeps the run's status, and writes it and all else that streams in to the run folder."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import importlib.metadata
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import ranklaunch
from ranklaunch.control import events as ev
from ranklaunch.control.failures import Cause, Failure
from ranklaunch.control.goodput import Goodput
from ranklaunch.control.known_errors import DISK_ADVICE
from ranklaunch.control.losses import NanWatch, training_losses
from ranklaunch.control.pace import Trend
from ranklaunch.control.phases import GangPhase
from ranklaunch.control.progress import Progress
from ranklaunch.control.retention import Scores, best_step
from ranklaunch.control.stragglers import Straggler
from ranklaunch.curves import json_number
from ranklaunch.driver.agent_client import AgentClient
from ranklaunch.plan.binding import Plan
from ranklaunch.spec.model import JobSpec
from ranklaunch.spec.secrets import Secrets
from ranklaunch.store import provenance, workdir
from ranklaunch.store.durable import replace_file
from ranklaunch.store.logs import Source
from ranklaunch.store.rebuild import RECORDED_KEYS
from ranklaunch.store.status import RankRow, Status
from ranklaunch.store.summary import Summary, is_long
from ranklaunch.store.writer import RunWriter
from ranklaunch.text import rank_ranges, some_of
from ranklaunch.wire.events import Phase, Point, Usage

if TYPE_CHECKING:
    from typing_extensions import Unpack

_HEARTBEAT_SECONDS = 5.0
_SUMMARY_SECONDS = 30.0
_PROGRESS_SECONDS = 0.4  # for steps and usage, which change all the time
_RANK_ROWS_A_SECOND = 2000  # so that a large gang's status is written less often
_GONE = (Phase.EXITED, Phase.FAILED, Phase.KILLED)
_FINISHED = (Phase.WAITING, *_GONE)
_NO_USAGE = RankRow(cpu_percent=None, memory_bytes=None, card_percent=None, card_memory_bytes=None)


class Recorder:
    def __init__(
        self,
        spec: JobSpec,
        writer: RunWriter,
        on_failure: Callable[[Failure], None],
        takes_over: bool = False,
    ) -> None:
        """Unless it takes over from a lost driver, the budget is fresh, and each node has a new chance."""
        stored = writer.run.stored_status()
        fresh: dict[str, Any] = {"restarts": {}, "excluded_nodes": [], "spare_nodes": []}
        stored = fresh | stored if takes_over else stored | fresh
        self.writer, self.status = writer, cast(Status, stored)
        self.trained_since = writer.run.trained_since()
        self.secrets = Secrets.of(spec)
        self.secrets.add_from(workdir.private_variables(Path(spec.workdir)))
        self.scores = Scores(spec.checkpoints.best, {int(step): v for step, v in stored["scores"].items()})
        goodput = Goodput(stored["goodput"], stored["furthest_step"], time.time())
        self.nans = NanWatch(
            stored.get("non_finite"), spec.retry.on_nan != "warn", bool(training_losses(stored["metrics"]))
        )
        self._progress = Progress(goodput, self.scores, Trend(stored.get("loss_trend", ())), self.nans)
        self._spec, self._on_failure = spec, on_failure
        self._written = self._patience = 0.0  # the status's last write, and how long after it the next is due
        self._at_work: set[int] = set()
        self._has_stepped = self._cannot_write = False
        self._unrecorded = {name: stored[name] for name in RECORDED_KEYS if name in stored}
        self._unwritten: dict[int, list[Point]] = {}  # by rank
        self._summary, self._summarised_at = Summary.of(writer.run, however_long=False), time.monotonic()
        self._phase = GangPhase()
        self.update(versions=own_versions(), phase=None, debugging=[])

    def tell(self, text: str) -> None:
        self.event("note", text=text)

    def warn(self, text: str) -> None:
        self.event("warning", text=text)

    def diagnose(self, text: str, source: str = "driver") -> None:
        """For whoever looks into a fault of ours. The job never depends on it."""
        with contextlib.suppress(OSError):
            self.writer.add_diagnostic(source, self.secrets.hide(text))

    def event(self, kind: str, **fields: Any) -> None:
        self._write(lambda: self.writer.add_event(kind, **self.secrets.hide(fields)))

    def update(self, **fields: Unpack[Status]) -> None:
        changed = {name: value for name, value in fields.items() if self.status.get(name) != value}
        self.status.update(fields)
        if changed:
            self._patience = 0.0
        self._unrecorded |= {name: changed[name] for name in RECORDED_KEYS if name in changed}

    def update_rank(self, rank: int, fields: RankRow) -> None:
        (self.status["scheduler"] if rank == ev.SCHEDULER else self.status["ranks"][rank]).update(fields)
        self._patience = 0.0

    def attempt_ordered(self, attempt: int) -> None:
        self._phase = GangPhase()
        self.update(attempts=attempt, phase=None)
        self._record_phase()

    def rank_entered(self, rank: int, phase: Phase, may_go_on: bool = False) -> None:
        """With `may_go_on`, one program of the rank's command has ended, and another may follow."""
        self.update_rank(rank, (_NO_USAGE if phase in _GONE else RankRow()) | {"phase": phase})
        self._phase.entered(rank, phase)
        if rank != ev.SCHEDULER:
            (self._at_work.discard if phase in _FINISHED else self._at_work.add)(rank)
        if phase in _FINISHED and not may_go_on and not self._at_work:
            self._phase.end()
        self._record_phase()

    def rank_debugs(self, rank: int, text: str, waits: bool) -> None:
        self.event("debug", attempt=self.status["attempts"], rank=rank, text=text, waits=waits)
        waiting = set(self.status["debugging"])
        self.update(debugging=sorted(waiting | {rank} if waits else waiting - {rank}))
        if waits and not waiting:
            self.write_status()  # before anybody is told to look
            run_id = self.writer.run.record()["id"]
            self.tell(f"rank {rank} waits in breakpoint(): attach with `launch debug {run_id}`")

    def begin_timing(self) -> None:
        """The wait for its turn is not the run's time."""
        self._progress.goodput.begin(time.time())

    def note_packages(self, packages: Mapping[str, str]) -> None:
        with contextlib.suppress(OSError):
            provenance.note(self.writer.run, packages=packages)

    def note_usage(self, by_rank: Mapping[int, Usage]) -> None:
        for rank, usage in by_rank.items():
            if (row := self.status["ranks"][rank])["phase"] not in _GONE:
                row.update(cast(RankRow, usage))
                self._progressed()

    def attempt_ending(self) -> None:
        self.update(debugging=[])
        self._phase.end()
        self._record_phase()

    def attempt_started(
        self, attempt: int, plan: Plan, agents: Sequence[AgentClient], from_step: int | None
    ) -> None:
        rows: list[RankRow] = []
        for rank in plan.ranks:
            agent, host = agents[rank.node], plan.nodes[rank.node].host
            row = RankRow(rank=rank.rank, host=host, device=rank.card, pid=None, step=None)
            pids = RankRow(supervisor_pid=agent.actors.rank_pids[rank.local_rank], agent_pid=agent.facts.pid)
            rows.append(row | {"phase": Phase.STARTING} | pids | _NO_USAGE)
        self.update(state="running", device=plan.device, ranks=rows, scheduler={"pid": None}, step=from_step)
        self._at_work, self._has_stepped = set(range(len(rows))), False
        self._progress.begin_attempt([row["host"] for row in rows], -1 if from_step is None else from_step)
        self.event("attempt", attempt=attempt, ranks=len(rows), from_step=from_step)
        if table := plan.table:
            self._write(lambda: replace_file(self.writer.run.table_file, table, sync=False))

    def add_metrics(self, rank: int, points: Sequence[Point]) -> None:
        """They reach the disk with `write_metrics`, so that a node's take one write."""
        self._unwritten.setdefault(rank, []).extend(points)
        for when, step, values in points:
            if named := self._progress.observe(rank, when, step, values):
                self._warn_of(named)
            for warning in self._progress.judge_losses(rank, step, values):
                self.warn(warning)
            self._phase.stepped(rank, step)
        row = self.status["ranks"][rank]
        row["step"] = points[-1][1]
        furthest = max(step for _, step, _ in points)
        self.status["step"] = max(furthest, self.status["step"] or 0) if self._has_stepped else furthest
        for other in () if self._has_stepped else self.status["ranks"]:  # often only one rank shows its steps
            if other["phase"] == Phase.PREPARING:
                self.update_rank(other["rank"], {"phase": Phase.TRAINING})
        self._has_stepped = True
        if row["phase"] not in (*_FINISHED, Phase.TRAINING):
            self.update_rank(rank, {"phase": Phase.TRAINING})
        self._progressed()
        self._record_phase()

    def write_metrics(self) -> None:
        unwritten, self._unwritten = self._unwritten, {}
        if unwritten:
            self._write(lambda: self.writer.add_metrics(self.status["attempts"], unwritten))
        for rank, points in unwritten.items() if self._summary and not self._cannot_write else ():
            for when, step, values in points:
                cast(Summary, self._summary).add(self.status["attempts"], rank, when, step, values)
        if time.monotonic() - self._summarised_at > _SUMMARY_SECONDS:
            self._write_summary()

    def _write_summary(self) -> None:
        self._summarised_at = time.monotonic()
        with contextlib.suppress(OSError):  # readers then catch up from the one before
            if self._summary and not self._cannot_write and is_long(self.writer.run):
                self._summary.write(self.writer.run)

    def add_log(self, source: Source, when: float, data: bytes) -> None:
        self._write(lambda: self.writer.add_log(source, when, data))

    def write_stacks(self, name: str, stacks: list[dict[str, Any]]) -> None:
        try:
            self.writer.write_stacks(name, stacks)
        except OSError as error:
            self.warn(f"the stacks were not stored: {error}")

    def note_code(self, attempt: int, code: Mapping[str, str], written_by_setup: Collection[str]) -> None:
        before = self.writer.run.last_start()["code"] if self.writer.run.start_file.exists() else code
        if changed := workdir.changed_code(before, code):
            self._write(lambda: self.writer.record_code(code, changed, attempt))
        edited = [name for name in changed if name not in written_by_setup]
        if any(name in before for name in edited):
            self.warn(f"the code has changed, and attempt {attempt} runs the new one: {some_of(edited)}")

    def rescore(self) -> None:
        self.scores.update(self.writer.run.checkpoints.steps())
        scores = self.scores.by_step
        self.update(scores=dict(scores), best_step=best_step(self._spec.checkpoints.best, scores))

    def restarting(self, restart: ev.Restart) -> dict[str, Any]:
        """Returns the cause as it is stored."""
        self._progress.goodput.restarting()
        self._cannot_write = False  # if it still cannot, the next attempt fails with that as its cause
        cause = self._describe(restart.cause)
        self.update(restarts=dict(Counter(self.status["restarts"]) + Counter([cause["kind"]])))
        self.event("restart", attempt=self.status["attempts"], cause=cause, delay=restart.delay)
        return cause

    def growing(self) -> None:
        self._progress.goodput.restarting()
        self.event("grow", attempt=self.status["attempts"])

    def flush(self, now: float | None = None) -> None:
        """Write the status if that is due."""
        now = time.monotonic() if now is None else now
        interval = max(self._patience, len(self.status["ranks"]) / _RANK_ROWS_A_SECOND)
        if now - self._written >= interval:
            self._patience, self._written = _HEARTBEAT_SECONDS, now
            self.write_status()

    def write_status(self, sync: bool = False) -> None:
        self._write(lambda: self.writer.write_status(self._summarised(), sync))
        if self._unrecorded:
            recorded, self._unrecorded = self._unrecorded, {}
            self._write(lambda: self.writer.add_event("status", **recorded))

    def finish(self, finish: ev.Finish) -> Status:
        self._progress.goodput.finish(time.time())
        self._write_summary()
        self.rescore()
        cause = self._describe(finish.cause) if finish.cause else None
        outcome = Status(
            state=finish.state, exit_code=finish.exit_code, cause=cause, replicas=finish.replicas
        )
        self.update(**outcome | Status(ended=time.time(), phase=None))
        self._cannot_write = False
        self._write(self.writer.give_up_reserve)
        self.write_status(sync=True)
        self.event("finished", **outcome)
        return self.status

    def disk_failure(self, error: OSError) -> Failure:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        problem = "the driver's disk is full" if is_full else "the driver cannot write"
        message = f"{problem}: {error.strerror} in {self.writer.run.path}; earlier checkpoints are untouched"
        advice = DISK_ADVICE if is_full else "Mend the folder, then use `launch resume`."
        kind = "disk_full" if is_full else "storage"
        return Failure(kind, message, time.time(), retry=False, advice=advice)

    def _progressed(self) -> None:
        self._patience = min(self._patience, _PROGRESS_SECONDS)

    def _warn_of(self, stragglers: Sequence[Straggler]) -> None:
        worst, others = stragglers[0], rank_ranges(found.rank for found in stragglers[1:])
        host = self.status["ranks"][worst.rank]["host"]
        self.warn(f"on {host}, {worst.text}" + (f". Also slow: rank {others}" if others else ""))

    def _record_phase(self) -> None:
        if self._phase.name != self.status["phase"]:
            self.update(phase=self._phase.name)
            self.event("phase", attempt=self.status["attempts"], phase=self._phase.name)

    def _summarised(self) -> Status:
        progress, rows = self._progress, self.status["ranks"]
        self.status["metrics"] |= {name: json_number(mean) for name, mean in progress.latest_means().items()}
        for row in rows:
            seconds = progress.pace.of_rank(row["rank"])
            row["step_seconds"], row["data_seconds"], row["compute_seconds"] = seconds
        stragglers = sorted(progress.stragglers.named.values(), key=lambda found: -found.lost_seconds)
        self.status |= Status(
            goodput=progress.goodput.summary(),
            furthest_step=progress.goodput.furthest_step,
            pace=progress.pace.of_gang(self.status["total_steps"], len(rows)),
            non_finite=self.nans.since,
            loss_trend=progress.loss.points(),
            stragglers=[dataclasses.asdict(found) | {"text": found.text} for found in stragglers],
        )
        return self.status

    def _describe(self, cause: Cause) -> dict[str, Any]:
        failure, rows = cause.failure, self.status["ranks"]
        row = rows[failure.rank] if failure.rank is not None and failure.rank < len(rows) else {}
        described = {
            "kind": failure.kind,
            "rank": failure.rank,
            "message": failure.message,
            "traceback": failure.traceback,
            "last_lines": failure.last_lines,
            "device_error": failure.device_error,
            "advice": failure.advice,
            **{name: row.get(name) for name in ("host", "device")},
            "step": row.get("step") if failure.step is None else failure.step,
            "same_on": cause.same,
            "others": [{"ranks": ranks, "message": message} for ranks, message in cause.others],
            "gave_up": cause.verdict,
        }
        return dict(self.secrets.hide(described))

    def _write(self, write: Callable[[], None]) -> None:
        if self._cannot_write:
            return
        try:
            write()
        except OSError as error:
            self._cannot_write = True
            self._on_failure(self.disk_failure(error))


def own_versions() -> dict[str, str]:
    versions = {"ranklaunch": ranklaunch.__version__}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["Ray"] = importlib.metadata.version("ray")
    return versions
