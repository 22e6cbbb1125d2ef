"""`launch pull`."""

from pathlib import Path

import click

from ranklaunch.cli import completion
from ranklaunch.cli.options import remark
from ranklaunch.errors import InputError
from ranklaunch.submit.handles import SubmittedRun, open_run


@click.command("pull")
@click.argument("reference", metavar="RUN", shell_complete=completion.runs)
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
def command(reference: str, folder: Path) -> None:
    """Copy a submitted or mirrored run's folder into DIR, which must be new or empty."""
    from ranklaunch.api import clusters

    run = open_run(reference)
    if not isinstance(run, SubmittedRun):
        raise InputError(f"that run is already here, in {run.path}. `pull` takes a handle or a mirror's URL.")
    click.echo(clusters.pull(run, folder, remark).path)
