"""`launch drill`."""

from __future__ import annotations

import dataclasses
import json
import signal
import sys
from typing import TYPE_CHECKING, Any

import click

from ranklaunch.cli import every_node, job_line, options
from ranklaunch.views.terminal import harmless

if TYPE_CHECKING:
    from ranklaunch.api.drills import Outcome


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
    from ranklaunch.api.targets import fitted_to

    for number in (signal.SIGTERM, signal.SIGHUP):  # its runs are detached, and must be stopped
        signal.signal(number, signal.default_int_handler)
    spec = line.load()
    with every_node.target_of(where) as target:
        outcome = drills.carry_out(fitted_to(target, spec), target, steps, options.remark)
        _show(outcome, as_json)
        sys.exit(outcome.verdict != "exact")


def _show(outcome: Outcome, as_json: bool) -> None:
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
