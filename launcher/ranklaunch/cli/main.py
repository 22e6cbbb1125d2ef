"""The entry point. A subcommand's module is imported only when it is needed, to keep the quick ones quick."""

from __future__ import annotations

import difflib
import importlib
import os
import signal
import sys

import click

import ranklaunch
from ranklaunch.errors import LaunchError
from ranklaunch.views.terminal import harmless

COMMANDS = (
    "run",
    "submit",
    "ls",
    "status",
    "logs",
    "metrics",
    "report",
    "stacks",
    "stop",
    "resume",
    "checkpoint",
    "pull",
    "ranktable",
    "doctor",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"ranklaunch.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*COMMANDS, "-h", "--help", "--version"):
            near = difflib.get_close_matches(args[0], COMMANDS, n=1)
            if near and args[0].isalpha() and not os.path.exists(args[0]):
                raise click.UsageError(
                    f"{args[0]} is neither a command nor a spec file. Did you mean {near[0]}?", ctx
                )
            args = ["run", *args]
        return super().parse_args(ctx, args)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    subcommand_metavar="SPEC | COMMAND",
)
@click.version_option(ranklaunch.__version__, prog_name="ranklaunch")
def launch() -> None:
    """Launch distributed MindSpore training: `launch SPEC` is short for `launch run SPEC`.

    RUN is a run folder, a run id or its unique prefix, a handle or a mirror's URL;
    without it, the newest run.
    Runs are kept in LAUNCH_RUNS_DIR, by default ./runs.
    """


def main() -> None:
    try:
        launch(prog_name="launch", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except LaunchError as error:
        click.echo(f"launch: {harmless(str(error))}", err=True)
        sys.exit(error.exit_code)
