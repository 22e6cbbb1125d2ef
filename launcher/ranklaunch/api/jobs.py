"""Getting a run ready for a driver on this machine."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ranklaunch.cluster.connection import Target
from ranklaunch.driver import tables
from ranklaunch.driver.detached import start_detached
from ranklaunch.driver.loop import drive
from ranklaunch.errors import InputError, LaunchError
from ranklaunch.plan import placement, platform
from ranklaunch.spec import recipes, rules, secrets
from ranklaunch.spec.loading import load_spec
from ranklaunch.spec.model import JobSpec
from ranklaunch.store import parts, stored_spec, workdir
from ranklaunch.store.objects import Location
from ranklaunch.store.paths import make_private
from ranklaunch.store.run import RunFolder, reading
from ranklaunch.store.writer import RunWriter


@dataclass
class Job:
    """A run whose folder is ready and locked, and whose driver has yet to start."""

    spec: JobSpec
    writer: RunWriter
    target: Target
    warnings: Sequence[str]

    def run(self) -> dict[str, Any]:
        """Drive it in this process, taking over its signals and environment. Returns the last status."""
        self._record_warnings()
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

    def _record_warnings(self) -> None:
        for warning in self.warnings:
            self.writer.add_event("warning", text=warning)


def new_job(spec: JobSpec, target: Target | None, overrides: Sequence[str], folder: Path | None) -> Job:
    target = target or Target()
    _check_before_start(spec, target)
    check_stores(spec)
    shown = stored_spec.overrides_of(spec, overrides)
    writer = RunWriter.create(spec.name, stored_spec.text_of(spec), shown, folder)
    return _ready(spec, writer, target, make_private(writer.run.path))  # the user may have made the folder


def resumed_job(run: RunFolder, target: Target | None, overrides: Sequence[str] = ()) -> Job:
    """Without a target it runs where it ran before, unless the folder is a copy."""
    spec = spec_to_resume(run, overrides)
    before = run.last_start()
    target = target or Target(**before["target"] if before.get("place") == run.place else {})
    _check_before_start(spec, target)
    writer = RunWriter(run)
    code = workdir.code_of(spec)
    changed = sorted(name for name in code | before["code"] if code.get(name) != before["code"].get(name))
    if secrets.secrets_of(spec) and spec.workdir == str(run.workdir_copy):
        changed = [name for name in changed if not name.endswith((".yaml", ".yml"))]  # masked when packed
    more = f" and {len(changed) - 10} more" if len(changed) > 10 else ""
    warning = f"the code has changed since the run last started: {', '.join(changed[:10])}{more}"
    writer.resume(stored_spec.text_of(spec), stored_spec.overrides_of(spec, overrides))
    return _ready(spec, writer, target, [warning] if changed else [])


def spec_to_resume(run: RunFolder, overrides: Sequence[str]) -> JobSpec:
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
    return secrets.with_secrets_from(os.environ, load_spec(run.spec_file, overrides, text))


def spec_warnings(spec: JobSpec) -> list[str]:
    user = "run does not name" if spec.run else "no parameter names"
    return [f"{name} has no effect: {user} ${{{name}}}" for name in rules.unused_values(spec)]


def check_stores(spec: JobSpec) -> None:
    env = os.environ | spec.env
    if spec.storage:
        Location(spec.storage, env).check_writable()
    for source in spec.inputs.values():
        if "://" in source:
            Location(source, env).check_exists()


def node_count(spec: JobSpec) -> int:
    path = tables.table_file(spec, os.environ)
    table = tables.read_table(path) if path else None
    return len(placement.ranks_by_node(spec, table if table and table.ready else None, 1))


def _ready(spec: JobSpec, writer: RunWriter, target: Target, warnings: list[str]) -> Job:
    run = writer.run
    writer.record_start(vars(target), workdir.code_of(spec))
    if spec.storage and recipes.reads_workdir(spec) and spec.workdir != str(run.workdir_copy):
        try:  # so that the mirror alone is enough to resume
            with open(run.packed_workdir, "wb") as archive:
                workdir.pack(Path(spec.workdir), archive, markers=secrets.Secrets(spec.env).markers)
        except (InputError, OSError) as error:
            run.packed_workdir.unlink(missing_ok=True)
            warnings.append(f"the mirror will not hold the code: {error}")
    return Job(spec, writer, target, spec_warnings(spec) + warnings)


def _check_before_start(spec: JobSpec, target: Target) -> None:
    platform.refuse_inside_a_rank(os.environ, [parent.name() for parent in psutil.Process().parents()])
    if spec.storage:
        Location(spec.storage, os.environ | spec.env)  # names a missing package or endpoint
    nodes = node_count(spec)
    needed, available = spec.resources.min_nodes or nodes, len(target.hosts) or 1
    if not target.address and needed > available:
        raise InputError(
            f"the gang can never fit: wanted {needed} nodes; available: {available}. "
            "Name more machines with --hosts, or a Ray cluster with --address."
        )
