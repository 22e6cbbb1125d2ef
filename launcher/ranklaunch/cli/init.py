"""`launch init`."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Mapping
from pathlib import Path

import click

from ranklaunch import examples
from ranklaunch.cli import options
from ranklaunch.errors import InputError
from ranklaunch.views.summary import table


def _job_names(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    return [name for name in examples.spec_files() if name.startswith(begun)]


@click.command("init")
@click.argument("job", required=False, shell_complete=_job_names)
@click.option("--list", "only_list", is_flag=True, help="List the jobs that it can write.")
@click.option(
    "--dir", "folder", type=click.Path(path_type=Path, file_okay=False), help="Write into this folder."
)
def command(job: str | None, only_list: bool, folder: Path | None) -> None:
    """Write a starter job, or a bundled one.

    The files go into the current folder, with a schema for editors. No file is ever overwritten.
    """
    if only_list:
        if job or folder:
            raise click.UsageError("--list writes nothing. Give it alone.")
        click.echo(table((name, examples.summary(file)) for name, file in examples.spec_files().items()))
        return

    from ranklaunch.spec.schema import schema_text

    folder = folder or Path()
    files = {folder / path: data for path, data in examples.files_of(job or examples.STARTER).items()}
    spec_file, schema_file = next(iter(files)), folder / examples.SCHEMA_FILE
    if changed := [str(path) for path, data in files.items() if _holds_other(path, data)]:
        raise InputError(
            f"{' and '.join(changed)} would be overwritten, so nothing was written. "
            "Choose another folder with --dir."
        )
    files[schema_file] = schema_text().encode()
    if _holds_other(schema_file, files[schema_file]):
        options.remark(f"kept {schema_file}. To renew it: launch schema > {shlex.quote(str(schema_file))}")
    new = {path: data for path, data in files.items() if not os.path.lexists(path)}
    _write_all(new)
    for path in new:
        click.echo(path)
    done = "written" if new else "already there"
    options.remark(f"the job is {done}. Start it with: launch {shlex.quote(str(spec_file))}")


def _holds_other(path: Path, data: bytes) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file() and path.read_bytes() == data:
            return False
    return os.path.lexists(path)


def _write_all(files: Mapping[Path, bytes]) -> None:
    """All or none: a file cut short would count as the user's own next time."""
    made = []
    for path, data in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "xb") as file:
                made.append(path)
                file.write(data)
        except OSError as error:
            for each in made:
                each.unlink()
            raise InputError(
                f"cannot write {path}: {error.strerror}. Choose another folder with --dir."
            ) from None
