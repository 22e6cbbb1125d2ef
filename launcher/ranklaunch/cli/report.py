"""`launch report`."""

from pathlib import Path

import click

from ranklaunch.cli import completion
from ranklaunch.submit.handles import open_run
from ranklaunch.views import report


@click.command("report")
@click.argument("references", metavar="[RUN]...", nargs=-1, shell_complete=completion.runs)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, dir_okay=False, readable=False),
    default="report.html",
    show_default=True,
    help="Write it to this file, or with - to stdout.",
)
def command(references: tuple[str, ...], output: Path) -> None:
    """Write one self-contained HTML page about a run, or comparing several."""
    runs = [open_run(reference, report.PARTS) for reference in references or [None]]
    if str(output) == "-":
        click.echo(report.report_html(runs).encode(), nl=False)
    else:
        click.echo(report.write(runs, output))
