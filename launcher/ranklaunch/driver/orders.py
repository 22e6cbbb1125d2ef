"""Telling a supervisor what to start and what to collect."""

from __future__ import annotations

import time

from ranklaunch.control.events import SCHEDULER
from ranklaunch.driver.recorder import Recorder
from ranklaunch.driver.site import Site
from ranklaunch.node.orders import OutputsOrder, ProcessOrder
from ranklaunch.plan import environment
from ranklaunch.spec.model import JobSpec
from ranklaunch.store.runs import runs_root


class Orders:
    def __init__(
        self,
        spec: JobSpec,
        site: Site,
        attempt: environment.Attempt,
        recorder: Recorder,
        from_step: int | None,
        standbys: list[str | None],
    ) -> None:
        self._standbys = standbys  # by node
        self._spec, self._site, self._plan, self._attempt = spec, site, site.plan, attempt
        self._run = recorder.writer.run
        self._began = time.time()
        self._secrets, self._epochs = recorder.secrets.markers, recorder.status["epochs"]
        self._from_step = from_step or 0
        self._skipped = [str(self._run.path), str(runs_root())]  # or a pattern would collect our own copies

    def scheduler(self) -> ProcessOrder:
        launch = environment.scheduler_launch(self._spec, self._plan, self._attempt)
        return self._process(SCHEDULER, 0, launch, self._plan.nodes[0].scratch)

    def rank(self, number: int) -> ProcessOrder:
        spec, rank = self._spec, self._plan.ranks[number]
        launch = environment.rank_launch(spec, self._plan, rank, self._attempt)
        watch = spec.checkpoints.watch if number == 0 or spec.checkpoints.ranks == "all" else None
        return self._process(number, rank.node, launch, self._working_folder(number)) | {
            "cpus": rank.cpus,
            "mirror": self._plan.nodes[rank.node].workdir if spec.cwd == "per_rank" else None,
            "written": [
                p.replace("${RANK_ID}", str(number)) for p in (*spec.outputs, spec.checkpoints.watch) if p
            ],
            "watch": watch and watch.replace("${RANK_ID}", str(number)),
            "patterns": spec.metrics.patterns,
            "common_lines": spec.recipe is None,
        }

    def outputs(self, number: int) -> OutputsOrder:
        rank = self._plan.ranks[number]
        # Ranks that share a folder would each send the same files.
        has_own_folder = self._spec.cwd == "per_rank" or rank.local_rank == 0
        patterns = [pattern for pattern in self._spec.outputs if has_own_folder or "${RANK_ID}" in pattern]
        return {
            "folder": environment.output_folder(self._plan.nodes[rank.node], number),
            "cwd": self._working_folder(number),
            "patterns": [pattern.replace("${RANK_ID}", str(number)) for pattern in patterns],
            "skipped": self._skipped,
            "since": self._began + self._site.clock_lead[self._site.nodes[rank.node].offer.id],
        }

    def _process(self, rank: int, node: int, launch: environment.Launch, cwd: str) -> ProcessOrder:
        """One that is only run and logged."""
        return ProcessOrder(
            attempt=self._attempt.number,
            rank=rank,
            argv=launch.argv,
            env=launch.env,
            cwd=cwd,
            cpus=(),
            standby=self._standbys[node],
            secrets=self._secrets,
            patterns=(),
            common_lines=False,
            epochs=self._epochs,
            step_limit=self._spec.timeouts.step,
            from_step=self._from_step,
            watch=None,
            mirror=None,
            written=(),
            skipped=self._skipped,
        )

    def _working_folder(self, number: int) -> str:
        index = self._plan.ranks[number].node
        node = self._plan.nodes[index]
        if self._spec.cwd == "workdir":
            return node.workdir
        # Here it can outlive the job, so that nothing a script wrote disappears.
        return (
            str(self._run.private_workdir(number))
            if self._site.nodes[index].is_local
            else f"{node.scratch}/work/{number}"
        )
