"""`launch wait`."""

import sys

import click

from ranklaunch import api
from ranklaunch.cli import options
from ranklaunch.views import console, screen


@click.command("wait")
@options.run_argument
def command(reference: str | None) -> None:
    """Wait until a run has ended, and exit with its code. Ctrl-C only stops waiting."""
    status = api.open_run(reference).wait()
    console.show_outcome(status, screen.STDOUT, below_output=False)
    sys.exit(1 if status["exit_code"] is None else status["exit_code"])
