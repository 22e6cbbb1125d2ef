"""`launch status`."""

import json
import sys

import click

from ranklaunch import api
from ranklaunch.cli import options
from ranklaunch.store.run import LIVE_STATES
from ranklaunch.submit.handles import open_run
from ranklaunch.views import summary


@click.command("status")
@options.run_argument
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON.")
@click.option(
    "--watch", is_flag=True, help="Show the live view until the run ends. Ctrl-C only stops watching."
)
def command(reference: str | None, as_json: bool, watch: bool) -> None:
    """Show a run's state, ranks, checkpoints and cause of failure."""
    if as_json and watch:
        raise click.UsageError("give either --json or --watch, not both.")
    if watch:
        _watch(reference)
        return
    status = api.open_run(reference).status()
    click.echo(json.dumps(status, indent=2) if as_json else summary.details(status))


def _watch(reference: str | None) -> None:
    from ranklaunch.views import console, screen

    with console.Watcher(open_run(reference, ["events.jsonl"])) as watcher:
        status = watcher.until_ended()
    if status["state"] in LIVE_STATES:
        sys.exit(1)  # its pipe was closed
    console.show_outcome(status, screen.STDOUT, below_output=False)
