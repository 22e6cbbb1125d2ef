"""`launch resume`."""

from typing import Any

import click

from ranklaunch.cli import options
from ranklaunch.cli.run import start
from ranklaunch.store.runs import find_run


@click.command("resume")
@options.run_argument
@options.set_option
@options.target_options
@options.detach_option
def command(reference: str | None, overrides: list[str], detach: bool, **where: Any) -> None:
    """Go on from a run's newest whole checkpoint."""
    from ranklaunch import api

    start(api.resumed_job(find_run(reference), options.named_target(**where), overrides), detach)
