"""`launch resume`."""

from typing import Any

import click

from ranklaunch.cli import every_node, options
from ranklaunch.cli.run import start
from ranklaunch.cli.submit import follow
from ranklaunch.submit.handles import SubmittedRun, open_run


@click.command("resume")
@options.run_argument
@options.set_option
@options.target_options
@options.detach_option
@click.option(
    "--start-over", is_flag=True, help="If the run's checkpoints are gone, train from the beginning."
)
def command(
    reference: str | None, overrides: list[str], detach: bool, start_over: bool, **where: Any
) -> None:
    """Go on from a run's newest whole checkpoint. RUN may also be the URL of its mirror."""
    from ranklaunch.api import clusters

    with every_node.target_of(where, detach):
        run = open_run(reference, () if detach else ("events.jsonl", "logs"))
        if job := clusters.job_to_resume(run, overrides, options.remark, start_over=start_over, **where):
            start(job, detach)
            return
    assert isinstance(run, SubmittedRun)
    if detach:
        clusters.resubmit(run, overrides, start_over)
        click.echo(run.handle)
    else:
        follow(run, begin=lambda: clusters.resubmit(run, overrides, start_over))
