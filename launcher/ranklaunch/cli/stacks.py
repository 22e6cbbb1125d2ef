"""`launch stacks`."""

import json
import time

import click

from ranklaunch.cli import options
from ranklaunch.errors import LaunchError
from ranklaunch.submit.handles import SubmittedRun, open_run
from ranklaunch.views import summary

_ANSWER_SECONDS = 30


@click.command("stacks")
@options.run_argument
def command(reference: str | None) -> None:
    """Show the Python stacks of the live ranks, equal ones grouped."""
    run = open_run(reference, ["stacks"])
    if isinstance(run, SubmittedRun) and run.status()["state"] == "pending":
        raise LaunchError("the job is waiting to start, so no rank runs yet. See `launch status`.")
    answer = run.stacks_file(run.request("stacks")) if run.is_live() else None
    deadline = time.monotonic() + _ANSWER_SECONDS
    while answer is None or not answer.exists():
        if not run.is_live():
            raise LaunchError(f"the run is not live (it is {run.status()['state']}). See `launch status`.")
        if time.monotonic() > deadline:
            raise LaunchError(f"the driver gave no answer in {_ANSWER_SECONDS} s. Is it suspended?")
        time.sleep(0.1)
    if not (stacks := json.loads(answer.read_bytes())):
        raise LaunchError("no rank is running at the moment. Try again when `launch status` shows some.")
    click.echo(summary.stacks_text(stacks))
