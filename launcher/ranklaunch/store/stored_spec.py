"""The spec that a run folder keeps: without secrets, and true to the folder's place after a move."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import yaml

from ranklaunch.errors import LaunchError
from ranklaunch.spec import secrets
from ranklaunch.spec.loading import moved_to, spec_as_yaml
from ranklaunch.spec.model import JobSpec
from ranklaunch.store import workdir
from ranklaunch.store.run import RunFolder
from ranklaunch.text import read_text
from ranklaunch_worker.recipes import catalog


def text_of(spec: JobSpec) -> str:
    return spec_as_yaml(secrets.without_secrets(spec))


def overrides_of(spec: JobSpec, overrides: Sequence[str]) -> list[str]:
    return secrets.overrides_without_secrets(list(overrides), spec)


def text_to_resume(run: RunFolder) -> str:
    """With a workdir that is at hand, if there is one."""
    stored = read_text(run.spec_file)
    try:
        data = yaml.safe_load(stored)
        named, is_built_in = Path(data["workdir"]), data.get("recipe") in catalog.RECIPES
    except (yaml.YAMLError, TypeError, KeyError):
        return stored  # loading the spec will say what is wrong with it
    start = run.last_start()
    was_at = RunFolder(Path(start.get("place", run.place).partition(":")[2]))
    if named == was_at.workdir_copy and was_at.path != run.path:
        return _with_own_workdir(run, stored)
    if os.path.isdir(named):
        return stored
    moved = _moved_along(named, was_at.path, run.path)
    if moved and (is_built_in or any((moved / name).exists() for name in start["code"])):
        return moved_to(moved, stored)
    return _with_own_workdir(run, stored) if is_built_in or run.packed_workdir.exists() else stored


def _with_own_workdir(run: RunFolder, stored: str) -> str:
    """Unpack the workdir that the folder carries, and return the stored spec for that copy."""
    unpack_own_workdir(run)
    return moved_to(run.workdir_copy, stored)


def unpack_own_workdir(run: RunFolder) -> None:
    try:
        if not run.workdir_copy.is_dir() and run.packed_workdir.exists():
            workdir.unpack(run.packed_workdir, run.workdir_copy)
        run.workdir_copy.mkdir(exist_ok=True)
    except OSError as error:
        raise LaunchError(
            f"cannot write {run.workdir_copy}: {error.strerror}. Resume a copy of the run that you may write."
        ) from None


def _moved_along(old_workdir: Path, old_run: Path, new_run: Path) -> Path | None:
    """Where the workdir is now, if the run lay within it and still lies the same way below some folder."""
    if not old_run.parent.is_relative_to(old_workdir):
        return None
    way_down = old_run.relative_to(old_workdir).parts
    return new_run.parents[len(way_down) - 1] if new_run.parts[-len(way_down) :] == way_down else None
