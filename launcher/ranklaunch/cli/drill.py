"""`launch drill`."""

import dataclasses
import json
import signal
import sys
from typing import Any

import click

from ranklaunch.cli import job_line, options
from ranklaunch.views.terminal import harmless


@job_line.command("drill")
@click.option(
    "--steps",
    type=click.IntRange(min=8),
    metavar="N",
    help="How many steps to compare. Default: 30, or until the job has saved, at most 1000.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the verdict as JSON.")
@options.target_options
def command(line: job_line.JobLine, steps: int | None, as_json: bool, **where: Any) -> None:
    """Rehearse a fault, and tell whether the job would survive it exactly."""
    from ranklaunch.api import drills
    from ranklaunch.api.targets import named_target
    from ranklaunch.cluster.interface import Target

    for number in (signal.SIGTERM, signal.SIGHUP):  # its runs are detached, and must be stopped
        signal.signal(number, signal.default_int_handler)
    outcome = drills.carry_out(line.load(), named_target(**where) or Target(), steps, options.remark)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(outcome)))
    else:
        rows = {
            "verdict": outcome.verdict.replace("_", " "),
            "first differing step": outcome.first_differing_step,
            "steps repeated": outcome.repeated_steps,
            "seconds to recover": outcome.recovery_seconds,
            "both runs are in": outcome.runs,
        }
        for name, value in rows.items():
            if value is not None:
                click.echo(f"{name:<22}{value}")
        click.echo(f"\n{harmless(outcome.advice)}")
    sys.exit(outcome.verdict != "exact")
