"""`launch status`."""

import json

import click

from ranklaunch.cli import options
from ranklaunch.submit.handles import open_run
from ranklaunch.views import summary


@click.command("status")
@options.run_argument
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON.")
def command(reference: str | None, as_json: bool) -> None:
    """Show a run's state, ranks, checkpoints and cause of failure."""
    status = open_run(reference).status()
    click.echo(json.dumps(status, indent=2) if as_json else summary.details(status))
