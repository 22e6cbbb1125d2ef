"""Arguments and options that several commands share."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from ranklaunch.cluster.connection import Target

F = TypeVar("F", bound=Callable[..., Any])

spec_argument = click.argument("spec_file", metavar="SPEC", type=click.Path(path_type=Path, readable=False))
run_argument = click.argument("reference", metavar="[RUN]", required=False)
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
        ("--hosts", "A,B", "Bring up a private Ray on these machines, over ssh."),
        ("--address", "HOST:PORT", "Use this Ray cluster (or RAY_ADDRESS) instead of a private one."),
    ):
        command = click.option(name, metavar=metavar, help=text)(command)
    return command


def named_target(address: str | None, hosts: str | None, hosts_python: str | None) -> Target | None:
    """None if neither the options nor the environment name one."""
    from ranklaunch.cluster.connection import Target

    if address and hosts is not None:
        raise click.UsageError("give either --address or --hosts, not both.")
    if hosts is not None:
        names = [name.strip() for name in hosts.split(",")]
        if len(set(names)) < len(names) or not all(names) or any(name.startswith("-") for name in names):
            raise click.UsageError(
                "--hosts takes distinct host names with commas between them, as in a,user@b."
            )
        return Target(hosts=names, hosts_python=hosts_python)
    if hosts_python:
        raise click.UsageError("--hosts-python is for the machines in --hosts. Name them, or leave it out.")
    address = address or os.environ.get("RAY_ADDRESS")
    return Target(None if address == "local" else address) if address else None


def remark(text: str) -> None:
    click.echo(f"launch: {text}", err=True)
