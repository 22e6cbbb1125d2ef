"""Carrying out a drill: two short runs of a job, each in its own copy of the working folder."""

from __future__ import annotations

import contextlib
import glob
import json
import math
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ranklaunch.agent.host.private_folder import PrivateFolder
from ranklaunch.agent.ranks.drill import STRIKE_VARIABLE, notes_file
from ranklaunch.api.jobs import new_job
from ranklaunch.api.runs import Run
from ranklaunch.cluster.interface import Target
from ranklaunch.control import drill
from ranklaunch.control.losses import is_training_loss
from ranklaunch.errors import InputError, LaunchError
from ranklaunch.spec.model import JobSpec
from ranklaunch.store.checkpoints import WEIGHT_SUFFIXES
from ranklaunch.store.run import RunFolder
from ranklaunch.store.runs import runs_root
from ranklaunch_worker import protocol

USUAL_STEPS, MOST_STEPS = 30, 1000  # without --steps, it goes on until the job has saved
_STEPS_AFTER_A_SAVE = 10
_MOST_SECONDS = 600  # of training, while it waits for that save
_COPIED_BYTES = 16 << 20


@dataclass(frozen=True)
class Outcome:
    """The keys of `launch drill --json`."""

    verdict: str
    advice: str
    reason: str = ""
    first_differing_step: int | None = None
    repeated_steps: int | None = None
    recovery_seconds: float | None = None
    runs: str | None = None  # their folder, unless all went well


def carry_out(spec: JobSpec, target: Target, steps: int | None, tell: Callable[[str], None]) -> Outcome:
    if (spec.checkpoints.watch or "").startswith("/"):
        raise InputError(
            f"a drill would write among the real checkpoints in {spec.checkpoints.watch}. Use --set to point "
            "the script and checkpoints.watch at a relative folder."
        )
    folder, is_worth_keeping = Path(tempfile.mkdtemp(prefix="drill-")), False
    try:
        outcome = _Drill(spec, target, steps, folder, tell).outcome()
        is_worth_keeping = outcome.runs is not None
        return outcome
    finally:
        if not is_worth_keeping:
            shutil.rmtree(folder, ignore_errors=True)


class _Drill:
    def __init__(
        self, spec: JobSpec, target: Target, steps: int | None, folder: Path, tell: Callable[[str], None]
    ) -> None:
        self._spec, self._target, self._steps, self._folder, self._tell = spec, target, steps, folder, tell
        self._first_step_at = math.inf

    def outcome(self) -> Outcome:
        self._tell("drill: the first steps, undisturbed")
        plain = self._run("undisturbed", {}, self._has_gone_far_enough)
        if failure := self._failure(plain, "undisturbed"):
            return failure
        ranks = range(len(plain.status()["ranks"]))
        showing = (
            rank
            for rank in reversed(ranks)
            if len({note["step"] for note in _notes(plain, 1, rank)} - {None}) > 1
        )
        if (rank := next(showing, None)) is None:
            raise LaunchError(
                "the job has shown no steps, so a drill has nothing to compare. Let it print its step and "
                "loss; metrics.patterns can read any form."
            )
        reference = _trace(plain, 1, rank)
        first, last = reference.steps[0], min(reference.steps[-1], self._last_step(plain))
        saved = [event["step"] for event in plain.events() if event["kind"] == "checkpoint"]
        strike = drill.step_to_strike(first, last, saved)

        self._tell(f"drill: the same again, with rank {rank} killed after step {strike}")
        struck = self._run(
            "struck",
            {STRIKE_VARIABLE: f"{rank}:{strike}"},
            lambda run, status: status["attempts"] > 1 and _furthest(status) >= last,
        )
        return self._failure(struck, "with a rank killed") or self._compare(reference, struck, rank)

    def _compare(self, reference: drill.Trace, struck: RunFolder, rank: int) -> Outcome:
        events, before, after = list(struck.events()), _trace(struck, 1, rank), _trace(struck, 2, rank)
        from_step = next(
            (e["from_step"] for e in events if e["kind"] == "attempt" and e["attempt"] == 2), None
        )
        killed_at = next((note["time"] for note in _notes(struck, 1, rank) if "is_killed" in note), None)
        # A score of the checkpoint that was loaded is no new step.
        after.steps = [step for step in after.steps if step != from_step]
        found = drill.judge(reference, before, after, from_step) if killed_at and after.steps else None
        if found is None or killed_at is None:
            raise LaunchError(
                "the job has shown too few steps with a loss to compare. Let it train longer, print more "
                "often, or raise --steps."
            )
        went_on_from = 0 if found.verdict == "starts_over" else from_step or after.steps[0] - 1
        stepped_at = next(note["time"] for note in _notes(struck, 2, rank) if note["step"] == after.steps[0])
        return Outcome(
            found.verdict,
            drill.ADVICE[found.reason],
            found.reason,
            found.first_differing_step,
            repeated_steps=max(0, before.steps[-1] - went_on_from),
            recovery_seconds=round(stepped_at - killed_at, 1),
            runs=None if found.verdict == "exact" else str(self._folder),
        )

    def _failure(self, run: RunFolder, how: str) -> Outcome | None:
        status = run.status()
        if status["state"] in ("succeeded", "stopped"):
            return None
        cause = status["cause"] or {"message": "its driver was lost", "advice": ""}
        advice = f"The job fails {how}: {cause['message']}. {cause['advice']}".strip()
        if protocol.DRILL_REFUSAL in cause["message"]:
            advice += " Use --set to point the script at a relative folder."
        return Outcome("fails", advice, runs=str(self._folder))

    def _last_step(self, run: RunFolder) -> int:
        start = next((point["step"] - 1 for point in run.metrics()), 0)
        # The first line of a script that prints rarely is not its first step.
        start = start if start >= (self._steps or USUAL_STEPS) else 0
        if self._steps:
            return start + self._steps
        saved = next((event["step"] for event in run.events() if event["kind"] == "checkpoint"), None)
        return max(start + USUAL_STEPS, saved + _STEPS_AFTER_A_SAVE) if saved else start + MOST_STEPS

    def _has_gone_far_enough(self, run: RunFolder, status: dict[str, Any]) -> bool:
        if not (step := _furthest(status)):
            return False
        self._first_step_at = min(self._first_step_at, time.monotonic())
        has_waited_enough = not self._steps and time.monotonic() - self._first_step_at > _MOST_SECONDS
        return step >= self._last_step(run) or (has_waited_enough and step >= USUAL_STEPS)

    def _run(
        self, name: str, env: dict[str, str], is_far_enough: Callable[[RunFolder, dict[str, Any]], bool]
    ) -> RunFolder:
        home = self._folder / name
        job = new_job(self._spec_in(home / "copy", env), self._target, [], home / "run")
        folder, run = job.writer.run, Run(job.writer.run)
        try:
            job.detach()
            while folder.is_live() and not is_far_enough(folder, folder.stored_status()):
                time.sleep(0.25)
        finally:
            run.stop()
        return folder

    def _spec_in(self, copy: Path, env: dict[str, str]) -> JobSpec:
        spec, policy = self._spec, self._spec.checkpoints
        workdir = _likeness(spec, copy)
        # How often we save does not change what is computed.
        every = max(1, (self._steps or USUAL_STEPS) // 4 - 1)
        is_ours = spec.recipe or policy.every
        env = (
            spec.env
            | env
            | {protocol.DRILL_VARIABLE: str(copy.parent), protocol.DRILL_EVERY_VARIABLE: str(every)}
        )
        return spec.model_copy(
            update={
                "workdir": str(workdir),
                "env": env,
                "storage": None,
                "checkpoints": policy.model_copy(update={"every": every if is_ours else None}),
                "retry": spec.retry.model_copy(update={"max": int(STRIKE_VARIABLE in env), "backoff": 0.0}),
            }
        )


def _likeness(spec: JobSpec, parent: Path) -> Path:
    """Code and weights are copied, and data is linked. What the job itself writes is left out."""
    source = Path(spec.workdir)
    written = [pattern.replace("${RANK_ID}", "*") for pattern in (spec.checkpoints.watch,) if pattern]
    skipped = [str(runs_root()), str(parent.parent)]
    skipped += [
        str(source / name) for each in written for name in glob.glob(each, root_dir=source, recursive=True)
    ]

    def is_copied(file: Path) -> bool:
        return file.suffix in WEIGHT_SUFFIXES or file.stat().st_size <= _COPIED_BYTES

    copy = parent / (source.name or "root")
    PrivateFolder().make_alike(source, copy, skipped, is_copied)
    with contextlib.suppress(OSError):  # for paths such as ../data
        for sibling in source.parent.iterdir():
            if sibling.name != copy.name:
                (parent / sibling.name).symlink_to(sibling)
    return copy


def _furthest(status: dict[str, Any]) -> int:
    return max((row["step"] or 0 for row in status["ranks"]), default=0)


def _notes(run: RunFolder, attempt: int, rank: int) -> list[dict[str, Any]]:
    file = run.outputs(rank) / notes_file(attempt)
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def _trace(run: RunFolder, attempt: int, rank: int) -> drill.Trace:
    notes = _notes(run, attempt, rank)
    trace = drill.Trace(
        steps=sorted({note["step"] for note in notes} - {None}),
        samples=[(note["step"], tuple(note["sample"])) for note in notes if "sample" in note],
    )
    for point in (point for point in run.metrics() if point["attempt"] == attempt):
        name = point["name"]
        if is_training_loss(name):
            trace.losses.setdefault(point["step"], {})[name, point["rank"]] = float(point["value"])
    return trace
