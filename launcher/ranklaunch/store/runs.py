"""The folder of all runs: listing them, and finding the one that a user means."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ranklaunch.errors import InputError, LaunchError
from ranklaunch.store.known import known_runs
from ranklaunch.store.run import RunFolder


def runs_root() -> Path:
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("LAUNCH_RUNS_DIR") or "runs")))


def submitted_root() -> Path:
    """Local copies of runs whose folders are on a cluster."""
    return runs_root() / ".submitted"


def all_runs() -> list[RunFolder]:
    """Oldest first."""
    root = runs_root()
    try:
        runs = [RunFolder(path) for path in (root.iterdir() if root.is_dir() else ())]
        runs += [RunFolder(path) for path in submitted_root().glob("*") if not (root / path.name).exists()]
    except OSError as error:
        raise InputError(f"cannot list {root}: {error.strerror}. Check LAUNCH_RUNS_DIR.") from None
    return sorted((run for run in runs if run.is_run()), key=_created)


def find_run(reference: str | None) -> RunFolder:
    """By folder, id or unique prefix of an id; without a reference, the newest."""
    run = _find(reference)
    run.record()  # so that no command misreads a newer format
    return run


def _find(reference: str | None) -> RunFolder:
    if reference == "":  # an unset variable, which would be a prefix of any id
        raise InputError("the run's name is empty. Give one, or leave it out for the newest run.")
    if reference is not None and RunFolder(Path(reference)).is_run():
        return RunFolder(Path(reference))
    runs = all_runs()
    if reference is None:
        if not runs:
            raise InputError(f"there is no run in {runs_root()}. Name a run folder, or set LAUNCH_RUNS_DIR.")
        return runs[-1]
    matches = [run for run in runs if any(name.startswith(reference) for name in _names(run))]
    matches = matches or [run for run in known_runs() if _names(run)[-1].startswith(reference)]
    matches = [run for run in matches if reference in _names(run)] or matches
    if not matches:
        raise InputError(f"{reference} is no run folder, and no run in {runs_root()}. See `launch ls`.")
    if len(matches) > 1:
        names = ", ".join(run.path.name for run in matches[-10:])
        raise InputError(f"{reference} fits {len(matches)} runs ({names}). Give more of the id.")
    return matches[0]


def _names(run: RunFolder) -> list[str]:
    with contextlib.suppress(LaunchError):
        return [run.path.name, run.record()["id"]]
    return [run.path.name]


def _created(run: RunFolder) -> float:
    with contextlib.suppress(LaunchError):
        return float(run.record()["created"])
    return run.record_file.stat().st_mtime
