"""Getting a run ready for a driver on this machine."""

from __future__ import annotations

import contextlib
import glob
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ranklaunch import files
from ranklaunch.cluster.interface import Target
from ranklaunch.control.goodput import seconds_spent
from ranklaunch.driver import tables
from ranklaunch.driver.detached import keep_a_driver, start_detached
from ranklaunch.driver.loop import drive
from ranklaunch.errors import InputError, LaunchError
from ranklaunch.plan import placement, platform
from ranklaunch.spec import recipes, rules, secrets
from ranklaunch.spec.command import for_run
from ranklaunch.spec.loading import load_spec
from ranklaunch.spec.model import JobSpec
from ranklaunch.store import known, parts, provenance, stored_spec, workdir
from ranklaunch.store.objects import Location
from ranklaunch.store.paths import make_private
from ranklaunch.store.run import RunFolder, reading
from ranklaunch.store.runs import runs_root
from ranklaunch.store.writer import RunWriter
from ranklaunch.submit import handles
from ranklaunch.submit.one_driver import refuse_second_driver
from ranklaunch.text import some_of


@dataclass
class Job:
    """A run whose folder is ready and locked, and whose driver has yet to start."""

    spec: JobSpec
    writer: RunWriter
    target: Target
    warnings: Sequence[str]
    is_submitted: bool = False  # so nobody is there to resume it
    follows_a_lost_driver: bool = False

    def run(self) -> dict[str, Any]:
        """Drive it in this process, taking over its signals and environment. Returns the last status."""
        self._record_warnings()
        if self.is_submitted and self.spec.survives_its_driver:
            with contextlib.closing(self.writer):
                keep_a_driver(self.spec, self.writer, self.target, self.follows_a_lost_driver)
            status = self.writer.run.status()
            return status | {"exit_code": 1} if status["exit_code"] is None else status
        try:
            last = drive(self.spec, self.writer, self.target)
            return self.writer.run.status() | last  # `last` holds even if the disk refused it
        finally:
            self.writer.close()

    def detach(self) -> None:
        try:
            self._record_warnings()
            start_detached(self.spec, self.writer, self.target)
        except OSError as error:
            raise LaunchError(
                f"cannot start a driver for {self.writer.run.path}: {error.strerror}. "
                "Mend that, then use `launch resume`."
            ) from None
        finally:
            self.writer.close()  # or the run would look live for as long as this process is

    def record_provenance(self) -> None:
        run = self.writer.run
        try:
            if left_out := provenance.record(run, self.spec, run.last_start()["code"]):
                self.writer.add_event(
                    "note", text=f"too large for the run's copy of the code: {some_of(left_out)}"
                )
        except OSError as error:
            self.warnings = [*self.warnings, f"the run's copy of the code is incomplete: {error}"]

    def _record_warnings(self) -> None:
        for warning in self.warnings:
            self.writer.add_event("warning", text=warning)


def new_job(
    spec: JobSpec,
    target: Target | None,
    overrides: Sequence[str],
    folder: Path | None,
    spec_file: Path | None = None,
) -> Job:
    target = target or Target()
    spec = spec.model_copy(update={"after": spec.after and str(_earlier_run(spec.after).path)})
    _check_before_start(spec, target)
    check_stores(spec)
    shown = stored_spec.overrides_of(spec, overrides)
    writer = RunWriter.create(spec.name, stored_spec.text_of(spec), shown, folder, spec_file=spec_file)
    warnings = make_private(writer.run.path)  # the user may have made the folder
    job = _ready(spec, writer, target, warnings + _of_earlier_files(for_run(spec, writer.run.record()["id"])))
    job.record_provenance()
    return job


def resumed_job(
    run: RunFolder, target: Target | None, overrides: Sequence[str] = (), start_over: bool = False
) -> Job:
    """Without a target it runs where it ran before, unless the folder is a copy."""
    spec = spec_to_resume(run, overrides, start_over)
    if spec.storage:
        refuse_second_driver(
            run, spec.storage, os.environ | spec.env, logging.getLogger("ranklaunch").warning
        )
    before = run.last_start()
    target = target or Target(**before["target"] if before.get("place") == run.place else {})
    _check_before_start(spec, target)
    writer = RunWriter(run)
    code = workdir.code_of(spec, before["code"])
    changed = workdir.changed_code(before["code"], code)
    if secrets.secrets_of(spec) and spec.workdir == str(run.workdir_copy):
        changed = [name for name in changed if not name.endswith((".yaml", ".yml"))]  # masked when packed
    writer.resume(stored_spec.text_of(spec), stored_spec.overrides_of(spec, overrides), start_over)
    if not changed:
        return _ready(spec, writer, target, [])
    writer.record_code(code, changed, run.stored_status()["attempts"] + 1)
    return _ready(
        spec, writer, target, [f"the code has changed since the run last started: {some_of(changed)}"]
    )


def spec_to_resume(run: RunFolder, overrides: Sequence[str], start_over: bool = False) -> JobSpec:
    status = run.status()
    if run.is_live():
        raise InputError(
            f"{status['id']} is still {status['state']}. Wait for it, or end it with `launch stop`."
        )
    if status["state"] == "succeeded" and not overrides:
        raise InputError(
            f"{status['id']} has succeeded. To train on, give it more, as in --set params.steps=N."
        )
    with reading(run.path):
        parts.refuse_links_that_lead_out(run.path)
    text = stored_spec.text_to_resume(run)
    stored = load_spec(run.spec_file, overrides, text)
    if (spent := seconds_spent(status["goodput"])) >= (stored.timeouts.total or math.inf):
        raise InputError(
            f"{status['id']} has run for {spent:,.0f} s, and so has used up timeouts.total. Give it a longer "
            "one with --set timeouts.total=…"
        )
    policy = for_run(stored, status["id"]).checkpoints
    # The driver will look among those that the trainer has left.
    has_some_in_place = policy.in_place and glob.glob(policy.watch or "", root_dir=stored.workdir)
    with reading(run.path):
        _check_checkpoints(run, start_over or bool(has_some_in_place))
    return secrets.with_secrets_from(dict(os.environ) | _secrets_at_home(run, stored, text), stored)


def spec_warnings(spec: JobSpec) -> list[str]:
    user = "run does not name" if spec.run else "no parameter names"
    unused = (f"{name} has no effect: {user} ${{{name}}}" for name in rules.unused_values(spec))
    return [*unused, *rules.unfilled_placeholders(spec)]


def check_stores(spec: JobSpec) -> None:
    env = os.environ | spec.env
    if spec.storage:
        Location(spec.storage, env).check_writable()
    for source in spec.inputs.values():
        if "://" in source:
            Location(source, env).check_exists()


def nodes_to_ask_for(spec: JobSpec) -> int:
    return _node_count(spec) + spec.resources.spare_nodes


def _node_count(spec: JobSpec) -> int:
    path = tables.table_file(spec, os.environ)
    table = tables.read_table(path) if path else None
    return len(placement.ranks_by_node(spec, table if table and table.ready else None, 1))


def _ready(spec: JobSpec, writer: RunWriter, target: Target, warnings: list[str]) -> Job:
    run = writer.run
    writer.record_start(vars(target), workdir.code_of(spec))
    known.remember(run)
    if spec.queue:
        known.enqueue(run)
    if spec.storage and recipes.reads_workdir(spec) and spec.workdir != str(run.workdir_copy):
        try:  # so that the mirror alone is enough to resume
            with open(run.packed_workdir, "wb") as archive:
                private = workdir.pack_to_share(spec, archive)
            if private:
                names = some_of(list(map(str, private)))
                warnings.append(f"the mirror will not hold {names}, where secrets are kept")
        except (InputError, OSError) as error:
            run.packed_workdir.unlink(missing_ok=True)
            warnings.append(f"the mirror will not hold the code: {error}")
    return Job(spec, writer, target, spec_warnings(spec) + warnings)


def _earlier_run(reference: str) -> RunFolder:
    if isinstance(run := handles.open_run(reference), handles.SubmittedRun):
        raise InputError(f"--after needs a run on this machine. Wait for {reference}, then pull it.")
    return run


def _of_earlier_files(spec: JobSpec) -> list[str]:
    pattern = (spec.checkpoints.watch or "").replace("${RANK_ID}", "*")
    if not (found := pattern and next(files.found_by(pattern, Path(spec.workdir), [str(runs_root())]), None)):
        return []
    return [
        f"checkpoints.watch already matches {found}, from before this run. A script that resumes by itself "
        "will go on from that. Put ${run.id} into the name of its folder, to give each run its own."
    ]


def _check_checkpoints(run: RunFolder, start_over: bool) -> None:
    """Weeks of training must not start over because a disk is not mounted."""
    store, had = run.checkpoints, run.steps_once_stored()
    were = (
        f"The run had checkpoints, the last of step {some_of(list(map(str, reversed(had[-3:]))))}. "
        if had
        else ""
    )
    if store.root.is_symlink() and not store.root.exists():
        raise InputError(
            f"{store.root} is a link to {os.readlink(store.root)}, which does not exist. {were}Mount that "
            "disk; or remove the link, and resume with --start-over."
        )
    if (
        had
        and not start_over
        and all(isinstance(store.examine(step), str) for step in reversed(store.steps()))
    ):
        raise InputError(
            f"{store.root} holds no whole checkpoint. {were}Mount their disk or restore them; or resume "
            "with --start-over to train from the beginning."
        )


def _secrets_at_home(run: RunFolder, stored: JobSpec, text: str) -> dict[str, str]:
    """Those of `params`, `setup` and `run` that the first spec file still has, unless --set replaced them."""
    record = run.record()
    wanted = (
        secrets.secrets_named_in(text) - secrets.secrets_named_in(str(record["overrides"])) - {*stored.env}
    )
    if wanted and record.get("spec_file"):
        with contextlib.suppress(LaunchError):
            found = secrets.secrets_of(load_spec(Path(record["spec_file"])))
            return {name: found[name] for name in wanted & found.keys()}
    return {}


def _check_before_start(spec: JobSpec, target: Target) -> None:
    platform.refuse_inside_a_rank(os.environ, [parent.name() for parent in psutil.Process().parents()])
    if spec.storage:
        Location(spec.storage, os.environ | spec.env)  # names a missing package or endpoint
    nodes = _node_count(spec)
    needed, available = spec.resources.min_nodes or nodes, len(target.hosts) or 1
    if not target.address and needed > available:
        raise InputError(
            f"the gang can never fit: wanted {needed} nodes; available: {available}. "
            "Name more machines with --hosts, or a Ray cluster with --address."
        )
