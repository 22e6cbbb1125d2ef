"""How a command line names a job: a spec file, or a script that takes all words after it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from ranklaunch.cli import options, other_launchers

if TYPE_CHECKING:
    from ranklaunch.spec.model import JobSpec


class JobLine(NamedTuple):
    file: str | None  # a spec file, a script or a module
    arguments: tuple[str, ...]
    is_module: bool
    overrides: list[str]

    @property
    def spec_file(self) -> Path | None:
        is_spec = not self.is_module and not str(self.file).endswith(other_launchers.SCRIPT_SUFFIXES)
        return Path(self.file) if is_spec and self.file is not None else None

    def load(self) -> JobSpec:
        from ranklaunch.api.scripts import spec_of_script
        from ranklaunch.spec.loading import load_spec

        if self.spec_file:
            return load_spec(self.spec_file, self.overrides)
        assert self.file is not None
        return spec_of_script(self.file, self.arguments, self.is_module, self.overrides, options.remark)


def command(name: str, needs_job: bool = True) -> Callable[[Callable[..., None]], click.Command]:
    """As `click.command`. The function gets a `JobLine` before its own options."""

    def make(function: Callable[..., None]) -> click.Command:
        job = "SPEC | SCRIPT" if needs_job else "[SPEC | SCRIPT]"

        @click.command(name, cls=_JobCommand)
        @click.argument("file", metavar=job, required=needs_job, type=click.Path(readable=False))
        @click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.Path(readable=False))
        @click.option("-n", "ranks", type=click.IntRange(min=1), metavar="N", help="Ranks on each node.")
        @click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for python -m.")
        @options.set_option
        @functools.wraps(function)
        def with_line(
            file: str | None,
            arguments: tuple[str, ...],
            ranks: int | None,
            is_module: bool,
            overrides: tuple[str, ...],
            **others: Any,
        ) -> None:
            sized = [f"resources.ranks_per_node={ranks}"] if ranks else []
            line = JobLine(file, arguments, is_module, [*overrides, *sized])
            if line.spec_file and arguments:
                raise click.UsageError(
                    f"Got unexpected extra arguments after {file}. Only a .py or .sh file takes arguments; "
                    "a spec is changed with --set."
                )
            function(line, **others)

        with_line.epilog = "SCRIPT is a .py or .sh file. Options go before it: all after it is the script's."
        return with_line

    return make


class _JobCommand(click.Command):
    """Options may follow a spec file, but end at a script."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        takes_value = {
            flag: not each.is_flag
            for each in self.get_params(ctx)
            if isinstance(each, click.Option)
            for flag in each.opts
        }
        ours, theirs, rest = other_launchers.split(args, takes_value)
        if theirs and not ctx.resilient_parsing:
            raise other_launchers.refusal(str(self.name), ours, theirs, rest)
        job = rest[1:] if rest[:1] == ["--"] else rest
        if not job or not ("-m" in ours or job[0].endswith(other_launchers.SCRIPT_SUFFIXES)):
            return super().parse_args(ctx, args)
        try:
            return super().parse_args(ctx, [*ours, "--", *job])
        except click.MissingParameter as error:
            remedy = f"Options go before {job[0]}: all after it is the script's."
            raise click.MissingParameter(remedy, ctx, error.param) from None
