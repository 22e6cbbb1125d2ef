"""`launch stop`."""

import contextlib
import sys

import click

from ranklaunch import api
from ranklaunch.cli import options
from ranklaunch.errors import InputError, LaunchError
from ranklaunch.store.run import LIVE_STATES, RunFolder
from ranklaunch.store.runs import all_runs
from ranklaunch.submit.handles import listed_status, open_run, with_handle
from ranklaunch.views import summary


@click.command("stop")
@options.run_argument
def command(reference: str | None) -> None:
    """Stop a run cleanly, and wait until it has ended."""
    run = open_run(reference) if reference else _the_live_run()
    if not run.is_live():
        options.remark("the run had already ended")
    click.echo(summary.closing(api.Run(run).stop()))


def _the_live_run() -> RunFolder:
    live = {}
    for run in all_runs():
        with contextlib.suppress(LaunchError):
            if listed_status(run)["state"] in LIVE_STATES:
                live[run.path.name] = with_handle(run)
    if len(live) <= 1:
        return next(iter(live.values())) if live else open_run(None)
    if not sys.stdin.isatty():
        raise InputError(f"{len(live)} runs are live: {', '.join(live)}. Say which, as in `launch stop RUN`.")
    for number, name in enumerate(live, 1):
        click.echo(f"{number}: {name}", err=True)
    chosen: int = click.prompt("Which run", type=click.IntRange(1, len(live)), err=True)
    return list(live.values())[chosen - 1]
