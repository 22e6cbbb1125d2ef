"""`launch ls`."""

import fnmatch
import json

import click

from ranklaunch.cli.options import remark
from ranklaunch.errors import LaunchError
from ranklaunch.store.runs import all_runs, runs_root
from ranklaunch.submit.handles import listed_status
from ranklaunch.views import summary

_STATES = ("pending", "running", "succeeded", "failed", "stopped", "lost")


@click.command("ls")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list of the runs' statuses.")
@click.option("--name", metavar="TEXT", help="Only runs whose name holds this; it may have * and ?.")
@click.option("--state", "states", type=click.Choice(_STATES), multiple=True, help="Only runs in this state.")
def command(as_json: bool, name: str | None, states: tuple[str, ...]) -> None:
    """List the runs, oldest first."""
    statuses = []
    for run in all_runs():
        try:
            if not name or fnmatch.fnmatch(run.record()["name"].lower(), f"*{name.lower()}*"):
                statuses += [
                    status for status in [listed_status(run)] if not states or status["state"] in states
                ]
        except LaunchError as error:
            remark(str(error))
    if as_json:
        click.echo(json.dumps(statuses, indent=2))
    elif statuses:
        click.echo(summary.listing(statuses))
    else:
        remark(f"there is no {'such ' * bool(name or states)}run in {runs_root()}")
