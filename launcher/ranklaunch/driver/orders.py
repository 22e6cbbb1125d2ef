"""Telling each agent what to start and what to collect."""

import time
from collections.abc import Sequence
from dataclasses import replace

from ranklaunch.control.events import SCHEDULER
from ranklaunch.driver.recorder import Recorder
from ranklaunch.driver.worker_group import WorkerGroup
from ranklaunch.plan import environment
from ranklaunch.plan.binding import Rank
from ranklaunch.spec.model import JobSpec
from ranklaunch.spec.rules import watches_folders
from ranklaunch.store.runs import runs_root
from ranklaunch.wire import requests as rq
from ranklaunch.wire.orders import OutputsOrder, ProcessOrder, WatchOrder


class Orders:
    """For one attempt."""

    def __init__(self, group: WorkerGroup, attempt: environment.Attempt, recorder: Recorder) -> None:
        self._spec, self._agents, self._plan, self._attempt = group.spec, group.agents, group.plan, attempt
        self._recorder, self._began = recorder, time.time()
        self._run = recorder.writer.run
        self._skipped = _skipped(recorder)

    def start(self, ranks: Sequence[Rank], standby: str | None, rescue_folder: str) -> rq.Start:
        """For the agent of those ranks."""
        spec, plan, step_limit = self._spec, self._plan, self._spec.timeouts.step
        processes = [self._rank(rank, standby) for rank in ranks]
        if ranks[0].rank == 0 and (launch := environment.scheduler_launch(spec, plan, self._attempt)):
            first, scratch = processes[0], plan.nodes[0].scratch
            own = ProcessOrder(
                first.attempt, SCHEDULER, launch.argv, launch.env, scratch, first.secrets, 0, standby
            )
            processes.insert(0, own)
        return rq.Start(
            processes,
            outputs={rank.rank: self._outputs(rank) for rank in ranks},
            rescue_folder=rescue_folder,
            gather_seconds=1 if step_limit == "auto" else min(1, step_limit / 10),  # or it looks like a hang
            device=plan.device,
            cards={rank.rank: rank.card for rank in ranks},
        )

    def _rank(self, rank: Rank, standby: str | None) -> ProcessOrder:
        spec, launch = self._spec, environment.rank_launch(self._spec, self._plan, rank, self._attempt)
        watched = _filled([spec.checkpoints.watch] if spec.checkpoints.watch else [], rank)
        cwd = self._working_folder(rank)
        watches = watched and (rank.rank == 0 or spec.checkpoints.ranks == "all")
        first_epoch, epoch_length = self._recorder.status["epochs"]
        return ProcessOrder(
            attempt=self._attempt.number,
            rank=rank.rank,
            argv=launch.argv,
            env=launch.env,
            cwd=cwd,
            secrets=self._recorder.secrets.markers,
            local_rank=rank.local_rank,
            standby=standby,
            cpus=rank.cpus,
            patterns=spec.metrics.patterns,
            common_lines=spec.recipe is None,
            epochs=(first_epoch, epoch_length or 0),
            from_step=self._attempt.from_step,
            watch=replace(
                watch_order(spec, self._recorder, cwd, self._agents[rank.node].clock_lead), pattern=watched[0]
            )
            if watches
            else None,
            likeness_of=self._plan.nodes[rank.node].workdir if spec.cwd == "per_rank" else None,
            written=_filled(spec.outputs, rank) + watched,
            skipped=self._skipped,
        )

    def _outputs(self, rank: Rank) -> OutputsOrder:
        # Ranks that share a folder would each send the same files.
        has_own_folder = self._spec.cwd == "per_rank" or rank.local_rank == 0
        return {
            "folder": environment.output_folder(self._plan.nodes[rank.node], rank.rank),
            "cwd": self._working_folder(rank),
            "patterns": _filled([p for p in self._spec.outputs if has_own_folder or "${RANK_ID}" in p], rank),
            "skipped": self._skipped,
            "since": self._began + self._agents[rank.node].clock_lead,
        }

    def _working_folder(self, rank: Rank) -> str:
        node = self._plan.nodes[rank.node]
        if self._spec.cwd == "workdir":
            return node.workdir
        if self._agents[rank.node].is_local:  # here it can outlive the job, so nothing disappears
            return str(self._run.private_workdir(rank.rank))
        return f"{node.scratch}/work/{rank.rank}"


def watch_order(spec: JobSpec, recorder: Recorder, cwd: str, clock_lead: float = 0) -> WatchOrder:
    policy = spec.checkpoints
    return WatchOrder(
        cwd,
        policy.watch or "",
        _skipped(recorder),
        watches_folders(spec),
        policy.done,
        policy.in_place,
        recorder.trained_since + clock_lead,
    )


def _skipped(recorder: Recorder) -> list[str]:
    return [str(recorder.writer.run.path), str(runs_root())]  # or a pattern would collect our own copies


def _filled(patterns: Sequence[str], rank: Rank) -> list[str]:
    return [pattern.replace("${RANK_ID}", str(rank.rank)) for pattern in patterns]
