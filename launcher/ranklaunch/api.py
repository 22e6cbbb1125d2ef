"""What the commands call to start and resume runs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

import ranklaunch
from ranklaunch.cluster.connection import Target
from ranklaunch.driver import tables, workdir
from ranklaunch.driver.detached import start_detached
from ranklaunch.driver.loop import drive
from ranklaunch.errors import InputError
from ranklaunch.plan import placement, platform
from ranklaunch.spec import rules, secrets
from ranklaunch.spec.loading import load_spec, spec_as_yaml
from ranklaunch.spec.model import JobSpec
from ranklaunch.store.run import RunFolder
from ranklaunch.store.writer import RunWriter


@dataclass
class Job:
    """A run whose folder is ready and locked, and whose driver has yet to start."""

    spec: JobSpec
    writer: RunWriter
    target: Target
    warnings: Sequence[str]

    def run(self) -> dict[str, Any]:
        """Drive it in this process, and return its last status."""
        self._record_warnings()
        try:
            last = drive(self.spec, self.writer, self.target)
            return self.writer.run.status() | last  # `last` holds even if the disk refused it
        finally:
            self.writer.close()

    def detach(self) -> None:
        self._record_warnings()
        start_detached(self.spec, self.writer, self.target)
        self.writer.close()

    def _record_warnings(self) -> None:
        for warning in self.warnings:
            self.writer.add_event("warning", text=warning)


def new_job(spec: JobSpec, target: Target, overrides: Sequence[str] = (), folder: Path | None = None) -> Job:
    _check_before_start(spec, target)
    shown = secrets.overrides_without_secrets(list(overrides), spec)
    writer = RunWriter.create(spec.name, spec_as_yaml(secrets.without_secrets(spec)), shown, folder)
    writer.record_start(vars(target), _code_of(spec))
    return Job(spec, writer, target, spec_warnings(spec))


def resumed_job(run: RunFolder, target: Target | None, overrides: Sequence[str] = ()) -> Job:
    """Without a target, it runs where it ran before."""
    status = run.status()
    if run.is_live():
        raise InputError(
            f"{status['id']} is still {status['state']}. Wait for it, or end it with `launch stop`."
        )
    if status["state"] == "succeeded" and not overrides:
        raise InputError(
            f"{status['id']} has succeeded. To train on, give it more, as in --set params.steps=N."
        )
    spec = secrets.with_secrets_from(os.environ, load_spec(run.spec_file, overrides))
    before = run.last_start()
    target = target or Target(**before["target"])
    _check_before_start(spec, target)
    writer = RunWriter(run)
    code = _code_of(spec)
    changed = sorted(name for name in code | before["code"] if code.get(name) != before["code"].get(name))
    warnings = spec_warnings(spec)
    if changed:
        more = f" and {len(changed) - 10} more" if len(changed) > 10 else ""
        warnings.append(f"the code has changed since the run last started: {', '.join(changed[:10])}{more}")
    writer.resume(
        spec_as_yaml(secrets.without_secrets(spec)), secrets.overrides_without_secrets(list(overrides), spec)
    )
    writer.record_start(vars(target), code)
    return Job(spec, writer, target, warnings)


def spec_warnings(spec: JobSpec) -> list[str]:
    return [
        f"params.{name} has no effect: run does not name ${{params.{name}}}"
        for name in rules.unused_params(spec)
    ]


def _check_before_start(spec: JobSpec, target: Target) -> None:
    platform.refuse_inside_a_rank(os.environ, [parent.name() for parent in psutil.Process().parents()])
    path = tables.table_file(spec, os.environ)
    table = tables.read_table(path) if path else None
    nodes = len(placement.ranks_by_node(spec, table if table and table.ready else None, 1))
    needed, available = spec.resources.min_nodes or nodes, len(target.hosts) or 1
    if not target.address and needed > available:
        raise InputError(
            f"the gang can never fit: wanted {needed} nodes; available: {available}. "
            "Name more machines with --hosts, or a Ray cluster with --address."
        )


def _code_of(spec: JobSpec) -> dict[str, str]:
    if spec.recipe:
        return {"ranklaunch's recipes": ranklaunch.__version__}
    return workdir.fingerprint(Path(spec.workdir))
