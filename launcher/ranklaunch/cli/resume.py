"""`launch resume`."""

from typing import Any

import click

from ranklaunch.cli import options
from ranklaunch.cli.run import start
from ranklaunch.cli.submit import follow
from ranklaunch.submit.handles import SubmittedRun, open_run


@click.command("resume")
@options.run_argument
@options.set_option
@options.target_options
@options.detach_option
def command(reference: str | None, overrides: list[str], detach: bool, **where: Any) -> None:
    """Go on from a run's newest whole checkpoint. RUN may also be the URL of its mirror."""
    from ranklaunch import api
    from ranklaunch.submit.mirrored import MirroredRun

    run = open_run(reference, () if detach else ("events.jsonl", "logs"))
    if isinstance(run, MirroredRun):
        start(api.job_from_mirror(run, options.named_target(**where), overrides, options.remark), detach)
    elif not isinstance(run, SubmittedRun):
        start(api.resumed_job(run, options.named_target(**where), overrides), detach)
    elif any(where.values()):
        raise click.UsageError(
            "a submitted run resumes on its cluster. To move it, pull it and resume the copy."
        )
    elif detach:
        api.resubmit(run, overrides)
        click.echo(run.handle)
    else:
        follow(run, begin=lambda: api.resubmit(run, overrides))
