"""`launch clean`."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click

from ranklaunch.cli import completion, options
from ranklaunch.errors import InputError, LaunchError
from ranklaunch.store import cleaning, known
from ranklaunch.store.run import LIVE_STATES, RunFolder
from ranklaunch.store.runs import all_runs, find_run
from ranklaunch.store.writer import RunWriter
from ranklaunch.submit.handles import listed_status
from ranklaunch.views import summary


@click.command("clean")
@click.argument("references", metavar="[RUN]...", nargs=-1, shell_complete=completion.runs)
@click.option(
    "--older-than", metavar="30d", default="0", help="Only what has ended, or was cached, so long ago."
)
@click.option("--dry-run", is_flag=True, help="Show what would be freed, and delete nothing.")
@click.option("--yes", is_flag=True, help="Do not ask.")
def command(references: tuple[str, ...], older_than: str, dry_run: bool, yes: bool) -> None:
    """Delete ended runs. Without RUN: all in the runs' folder, and this machine's cache of inputs."""
    from ranklaunch.agent.host.input_cache import cache_folder
    from ranklaunch.spec.values import seconds_in

    try:
        before = time.time() - seconds_in(older_than)
    except ValueError as error:
        raise InputError(f"--older-than: {error}.") from None
    if older_than.strip("0. ").isdecimal():
        raise InputError(
            f"--older-than {older_than} has no unit. Write it as {older_than}d or {older_than}h."
        )
    live = _specs_of_live_runs()
    named = {run.path: run for run in map(find_run, references)}
    runs = dict(_ended(list(named.values()) or all_runs(), before, live, must_go=bool(named)))
    cached = [] if named else cleaning.cached_inputs(cache_folder(os.environ))
    if cached and any(spec.get("inputs") or spec.get("after") for spec in live):
        options.remark("the cache of inputs stays, since a live run may use it")
        cached = []
    cached = [entry for entry in cached if entry.stat().st_mtime <= before]
    sizes = [(run.path, state, cleaning.size_of(cleaning.own_entries(run))) for run, state in runs.items()]
    sizes += [(entry, "cached input", cleaning.size_of([entry])) for entry in cached]
    if not sizes:
        return options.remark("there is nothing to clean")
    total = f"{sum(size for _, _, size in sizes) / 1e6:,.1f} MB"
    click.echo(summary.table([(f"{size / 1e6:,.1f} MB", state, path) for path, state, size in sizes]))
    if dry_run:
        return options.remark(f"that would free {total}")
    if not yes and not sys.stdin.isatty():
        raise InputError(f"nothing was deleted. To free these {total}, checkpoints included, add --yes.")
    if yes or click.confirm(f"Delete these {total}, checkpoints included?", err=True):
        for run in runs:
            _delete(run)
        cleaning.delete(cached)
        options.remark(f"freed {total}")


def _ended(
    runs: list[RunFolder], before: float, live: list[dict[str, object]], must_go: bool
) -> Iterator[tuple[RunFolder, str]]:
    needed = {os.path.realpath(str(spec["after"])) for spec in live if spec.get("after")}
    for run in runs:
        try:
            status = listed_status(run)
            if run.path.is_symlink():
                raise InputError(f"{run.path} is only a link. To delete that run, name {run.path.resolve()}.")
            if status["state"] in LIVE_STATES or run.has_driver():
                raise InputError(f"{status['id']} is live. End it with `launch stop` first.")
            if os.path.realpath(run.path) in needed:
                raise InputError(f"{status['id']} stays, since a live run comes after it.")
        except LaunchError as error:
            if must_go:
                raise
            options.remark(str(error))
            continue
        if (status.get("ended") or status["heartbeat"]) <= before:
            yield run, status["state"]


def _specs_of_live_runs() -> list[dict[str, object]]:
    import yaml

    specs = []
    for run in {run.path: run for run in (*known.known_runs(), *all_runs())}.values():
        with contextlib.suppress(LaunchError, OSError, yaml.YAMLError):
            specs += [dict(yaml.safe_load(run.spec_file.read_bytes()))] if run.is_live() else []
    return specs


def _delete(run: RunFolder) -> None:
    with contextlib.closing(RunWriter(run)):  # it may have been resumed while we asked
        entries = cleaning.own_entries(run)
        for link in filter(Path.is_symlink, entries):
            options.remark(f"{link} is a link; what it leads to stays: {link.readlink()}")
        cleaning.delete(entries)
    try:
        run.path.rmdir()
    except OSError:
        options.remark(f"{run.path} stays, with files that the run did not write")
