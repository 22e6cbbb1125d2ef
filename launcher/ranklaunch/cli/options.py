"""Arguments and options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ranklaunch.cli import completion

F = TypeVar("F", bound=Callable[..., Any])

run_argument = click.argument("reference", metavar="[RUN]", required=False, shell_complete=completion.runs)
set_option = click.option(
    "--set", "overrides", multiple=True, metavar="FIELD=VALUE", help="Change a field, as in params.lr=0.01."
)
detach_option = click.option("--detach", is_flag=True, help="Print the run id and return; the job goes on.")


def target_options(command: F) -> F:
    for name, metavar, text in (
        (
            "--hosts-python",
            "PATH",
            "The Python with Ray on those hosts. Default: this one's path, else python3.",
        ),
        (
            "--hosts",
            "A,B|FILE",
            "Bring up a private Ray on these machines, over ssh; also a:8 or node[01-04].",
        ),
        ("--address", "HOST:PORT", "Use this Ray cluster (or RAY_ADDRESS) instead of a private one."),
    ):
        command = click.option(name, metavar=metavar, help=text)(command)
    return command


def remark(text: str) -> None:
    click.echo(f"launch: {text}", err=True)
