"""`launch completion`, and what a shell is offered."""

from __future__ import annotations

import contextlib
import glob
import re

import click
from click.shell_completion import CompletionItem, get_completion_class

from ranklaunch.errors import LaunchError


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def command(ctx: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    \b
    In ~/.bashrc:    eval "$(launch completion bash)"
    In ~/.zshrc:     eval "$(launch completion zsh)"
    In config.fish:  launch completion fish | source
    """
    completion = get_completion_class(shell)
    assert completion is not None
    click.echo(completion(ctx.find_root().command, {}, "launch", "_LAUNCH_COMPLETE").source())


def runs(ctx: click.Context, param: click.Parameter, begun: str) -> list[CompletionItem]:
    """Ids, newest first; where none fits, the shell's own folders."""
    from ranklaunch.store.runs import all_runs

    names = []
    with contextlib.suppress(LaunchError, OSError):
        names = [run.path.name for run in reversed(all_runs())]
    return _fitting(names, begun) or [CompletionItem(begun, type="dir")]


def commands_or_specs(commands: list[CompletionItem], begun: str) -> list[CompletionItem]:
    """A shell shows either our words or its own files, so it gets its turn once no command fits."""
    if not commands:
        return [CompletionItem(begun, type="file")]
    return commands + _fitting(sorted(glob.glob("*.yaml") + glob.glob("*.yml")), begun)


def _fitting(names: list[str], begun: str) -> list[CompletionItem]:
    # bash inserts a word as it is, so none may need quotes.
    return [
        CompletionItem(name) for name in names if name.startswith(begun) and re.fullmatch(r"[\w.+@=-]+", name)
    ]
