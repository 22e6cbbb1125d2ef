"""`launch metrics`."""

import json
import sys

import click

from ranklaunch.cli import options
from ranklaunch.submit.handles import open_run
from ranklaunch.views import metrics


@click.command("metrics")
@options.run_argument
@click.option("--json", "as_json", is_flag=True, help="Print every point, one JSON object a line.")
@click.option("--csv", "as_csv", is_flag=True, help="Print every point as CSV.")
def command(reference: str | None, as_json: bool, as_csv: bool) -> None:
    """Summarise a run's metrics, or print every point."""
    if as_json and as_csv:
        raise click.UsageError("give either --json or --csv, not both.")
    run = open_run(reference, ["metrics"])
    if as_json:
        sys.stdout.writelines(json.dumps(point) + "\n" for point in run.metrics())
    elif as_csv:
        metrics.write_csv(run.metrics, sys.stdout.buffer)
    else:
        click.echo(metrics.table_of(run))
    sys.stdout.flush()
