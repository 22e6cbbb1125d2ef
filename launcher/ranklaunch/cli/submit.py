"""`launch submit`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from ranklaunch.cli import job_line, options

if TYPE_CHECKING:
    from ranklaunch.submit.handles import SubmittedRun


@job_line.command("submit")
@click.option("--to", required=True, metavar="http://HEAD:8265|slurm|k8s", help="The cluster.")
@click.option(
    "--wait", is_flag=True, help="Follow the job, and exit with its code. Ctrl-C only stops following."
)
@click.option("--dry-run", is_flag=True, help="Print the request, script or manifest, and send nothing.")
def command(line: job_line.JobLine, to: str, wait: bool, dry_run: bool) -> None:
    """Hand a job to a cluster, and print its handle."""
    from ranklaunch.api import clusters, jobs

    if wait and dry_run:
        raise click.UsageError("give either --wait or --dry-run, not both.")
    spec = line.load()
    for warning in jobs.spec_warnings(spec):
        options.remark(warning)
    submission = clusters.submission(spec, to, line.overrides, checks_stores=not dry_run)
    if dry_run:
        click.echo(submission.request())
        return
    if to == "k8s" and not spec.storage:
        options.remark(
            "warning: without `storage`, the results vanish with the pods after kubernetes.keep_for"
        )
    run = submission.send()
    options.remark("submitted; status, logs, metrics, stop, resume and pull take this handle")
    click.echo(run.handle)
    if wait:
        follow(run)


def follow(run: SubmittedRun, begin: Callable[[], None] | None = None) -> None:
    """Show the run as if it were in the foreground, all on stderr, and exit with its code."""
    from ranklaunch.views import console
    from ranklaunch.views.screen import STDERR

    run.wanted = ("events.jsonl", "logs")
    with console.Console(run, rank_output=STDERR, from_its_beginning=begin is None) as shown:
        if begin:
            begin()
        status = shown.until_ended()
    console.show_outcome(status, STDERR)
    sys.exit(1 if status["exit_code"] is None else status["exit_code"])
