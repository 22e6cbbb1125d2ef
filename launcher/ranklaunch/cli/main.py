"""The entry point. A subcommand's module is imported only when it is needed, to keep the quick ones quick."""

from __future__ import annotations

import difflib
import errno
import importlib
import os
import signal
import sys
from itertools import takewhile

import click
from click.shell_completion import CompletionItem

import ranklaunch
from ranklaunch.cli import completion, other_launchers
from ranklaunch.errors import LaunchError
from ranklaunch.plan.platform import refuse_other_systems
from ranklaunch.views.terminal import harmless

COMMANDS = (
    "init",
    "run",
    "submit",
    "ls",
    "status",
    "logs",
    "metrics",
    "report",
    "stacks",
    "debug",
    "wait",
    "stop",
    "resume",
    "checkpoint",
    "pull",
    "clean",
    "ranktable",
    "doctor",
    "drill",
    "schema",
    "completion",
)
_MEANT = {"help": "--help", "kill": "stop", "cancel": "stop", "ps": "ls", "list": "ls", "rm": "clean"}
_STARTS_RANKS = ("run", "resume", "doctor", "drill")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"ranklaunch.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*COMMANDS, "-h", "--help", "--version"):
            near = (
                [_MEANT[args[0]]] if args[0] in _MEANT else difflib.get_close_matches(args[0], COMMANDS, n=1)
            )
            is_known = args[0] in other_launchers.NAMES or os.path.exists(args[0])
            if near and args[0].isalpha() and not is_known and not ctx.resilient_parsing:
                raise click.UsageError(
                    f"{args[0]} is neither a command nor a spec file. Did you mean {near[0]}?", ctx
                )
            args = ["run", *args]
        ours = set(takewhile(lambda word: not word.endswith(other_launchers.SCRIPT_SUFFIXES), args))
        if args and args[0] in _STARTS_RANKS and not (ctx.resilient_parsing or {"-h", "--help"} & ours):
            refuse_other_systems(sys.platform)
        return super().parse_args(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        found = super().shell_complete(ctx, incomplete)
        return found if incomplete.startswith("-") else completion.commands_or_specs(found, incomplete)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    subcommand_metavar="SPEC | SCRIPT [ARGS]... | COMMAND",
)
@click.version_option(ranklaunch.__version__, prog_name="ranklaunch")
def launch() -> None:
    """Launch distributed training: `launch SPEC` is short for `launch run SPEC`.

    A script needs no spec: `launch -n 8 train.py ARGS...` starts it on eight ranks.

    RUN is a run folder, a run id or its unique prefix, a handle or a mirror's URL;
    without it, the newest run.
    Runs are kept in LAUNCH_RUNS_DIR, by default ./runs.
    """


def main() -> None:
    try:
        if os.name != "posix":  # where most commands cannot even be imported
            refuse_other_systems(sys.platform)
        try:
            launch(prog_name="launch", standalone_mode=False)
        finally:
            if sys.stdout:  # here, where its failure can still be explained
                sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except LaunchError as error:
        click.echo(f"launch: {harmless(str(error))}", err=True)
        sys.exit(error.exit_code)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try the unwritten rest again
        if error.errno != errno.EPIPE:
            is_output = not error.filename and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            advice = f"cannot write the output: {error.strerror}. Free some space, or send it elsewhere."
            click.echo(f"launch: {advice if is_output else harmless(str(error))}", err=True)
        sys.exit(1)
