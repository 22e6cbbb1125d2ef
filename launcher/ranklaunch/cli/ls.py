"""`launch ls`."""

import json

import click

from ranklaunch.cli.options import remark
from ranklaunch.errors import LaunchError
from ranklaunch.store.runs import all_runs, runs_root
from ranklaunch.submit.handles import listed_status
from ranklaunch.views import summary


@click.command("ls")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list of the runs' statuses.")
def command(as_json: bool) -> None:
    """List the runs, oldest first."""
    statuses = []
    for run in all_runs():
        try:
            statuses.append(listed_status(run))
        except LaunchError as error:
            remark(str(error))
    if as_json:
        click.echo(json.dumps(statuses, indent=2))
    elif statuses:
        click.echo(summary.listing(statuses))
    else:
        remark(f"there is no run in {runs_root()}")
