"""`launch debug`. Lines go to the rank as requests, and its answers come back as events."""

import time
from collections.abc import Iterator
from typing import Any

import click

from ranklaunch.cli import options
from ranklaunch.errors import InputError
from ranklaunch.store.run import RunFolder
from ranklaunch.submit.copied import CopiedRun
from ranklaunch.submit.handles import open_run
from ranklaunch.text import rank_ranges
from ranklaunch.views.terminal import harmless

_LOOK_SECONDS = 0.05


@click.command("debug")
@options.run_argument
@click.option("--rank", type=click.IntRange(0), metavar="N", help="Which one, if several ranks wait.")
def command(reference: str | None, rank: int | None) -> None:
    """Attach to a rank that waits in breakpoint(). `c` lets it go on; Ctrl-D leaves it waiting."""
    if isinstance(run := open_run(reference), CopiedRun):
        raise InputError("this needs the run's own folder. Run it on the driver's machine.")
    status = run.status()
    waiting = status.get("debugging", []) if status["state"] == "running" else []
    if not waiting or rank not in (None, *waiting):
        others = f"rank {rank_ranges(waiting)} does" if waiting else "put `breakpoint()` into the script"
        who = "no rank waits" if rank is None else f"rank {rank} does not wait"
        raise InputError(f"{who} in a breakpoint; {others}.")
    _attach(run, waiting[0] if rank is None else rank, status["attempts"])
    if others := rank_ranges(set(waiting) - {waiting[0] if rank is None else rank}):
        options.remark(f"rank {others} waits too")


def _attach(run: RunFolder, rank: int, attempt: int) -> None:
    def own(event: dict[str, Any]) -> bool:
        return (event["kind"], event.get("rank"), event.get("attempt")) == ("debug", rank, attempt)

    def answers() -> Iterator[dict[str, Any]]:
        yield from list(filter(own, events))[-1:]
        while (status := run.status())["state"] == "running" and status["attempts"] == attempt:
            yield from filter(own, events)
            time.sleep(_LOOK_SECONDS)

    events = run.events()
    options.remark(f"attached to rank {rank}")
    for answer in answers():
        output, _, prompt = harmless(answer["text"]).rpartition("\n")
        click.echo(output, nl=bool(output))
        if not answer["waits"]:
            return options.remark(f"rank {rank} goes on")
        try:
            run.request(f"debug-{rank}", input(prompt))
        except EOFError:
            return options.remark(f"rank {rank} still waits")
    options.remark("its attempt has ended")
