"""`launch SPEC` and `launch SCRIPT`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ranklaunch.cli import completion, every_node, job_line, options

if TYPE_CHECKING:
    from ranklaunch.api.jobs import Job


@job_line.command("run")
@click.option("--run-dir", type=click.Path(path_type=Path), help="The run's folder; new or empty.")
@click.option(
    "--after", metavar="RUN", shell_complete=completion.runs, help="Wait until that run has succeeded."
)
@click.option("--queue", is_flag=True, help="Wait in turn for this machine's cards.")
@options.target_options
@options.detach_option
@click.option(
    "--dry-run",
    is_flag=True,
    help="Print ranks, devices, environments and the rank table; train nothing. It contacts any other nodes.",
)
def command(
    line: job_line.JobLine,
    run_dir: Path | None,
    detach: bool,
    dry_run: bool,
    after: str | None,
    queue: bool,
    **where: Any,
) -> None:
    """Run the job that a spec file describes, or a script."""
    from ranklaunch.api import jobs
    from ranklaunch.api.targets import fitted_to
    from ranklaunch.driver.preview import preview
    from ranklaunch.views.plan import plan_text

    if after == "":  # an unset variable
        raise click.UsageError("--after is empty. Give a run's id.")
    turns = [f"after={json.dumps(after, ensure_ascii=False)}"] * bool(after) + ["queue=true"] * queue
    spec = line._replace(overrides=[*line.overrides, *turns]).load()
    with every_node.target_of(where, detach) as target:
        spec = fitted_to(target, spec)
        if dry_run:
            for warning in jobs.spec_warnings(spec):
                options.remark(warning)
            click.echo(plan_text(spec, preview(spec, target, options.remark)))
        else:
            start(jobs.new_job(spec, target, line.overrides, run_dir, line.spec_file), detach)


def start(job: Job, detach: bool) -> None:
    if not detach:
        sys.exit(show_and_run(job)["exit_code"])
    for warning in job.warnings:
        options.remark(warning)
    job.detach()
    options.remark(f"started in {job.writer.run.path}")
    click.echo(job.writer.run.record()["id"])


def show_and_run(job: Job) -> dict[str, Any]:
    from ranklaunch.views import console, screen

    run = job.writer.run
    screen.write(screen.STDERR, f"launch: run {run.record()['id']} in {run.path}")
    with console.Console(run):
        status = job.run()
    console.show_outcome(status, screen.STDOUT)
    return status
