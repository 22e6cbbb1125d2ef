"""`launch report`."""

from pathlib import Path

import click

from ranklaunch.errors import LaunchError
from ranklaunch.submit.handles import open_run
from ranklaunch.views import report


@click.command("report")
@click.argument("references", metavar="[RUN]...", nargs=-1)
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
    page = report.report_html(runs).encode()
    if str(output) == "-":
        click.echo(page, nl=False)
        return
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(page)
    except OSError as error:
        raise LaunchError(f"cannot write {output}: {error.strerror}. Choose another place with -o.") from None
    click.echo(output.absolute())
