"""`launch stop`."""

import contextlib
import sys
import time

import click

from ranklaunch.cli import options
from ranklaunch.errors import InputError, LaunchError
from ranklaunch.store.run import LIVE_STATES, RunFolder
from ranklaunch.store.runs import all_runs
from ranklaunch.submit.handles import listed_status, open_run, with_handle
from ranklaunch.views import summary

_ANSWER_SECONDS = 60


@click.command("stop")
@options.run_argument
def command(reference: str | None) -> None:
    """Stop a run cleanly, and wait until it has ended."""
    run = open_run(reference) if reference else _the_live_run()
    if run.is_live():
        request = run.requests / run.request("stop")
        deadline = time.monotonic() + _ANSWER_SECONDS
        while run.is_live() or (run.is_run() and run.has_driver()):
            if time.monotonic() > deadline and request.exists():
                raise LaunchError(
                    f"the driver has not taken the request in {_ANSWER_SECONDS} s. Is it suspended?"
                )
            time.sleep(0.1)
    else:
        options.remark("the run had already ended")
    click.echo(summary.closing(run.status()))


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
