"""`launch checkpoint`."""

import shutil
from pathlib import Path

import click

from ranklaunch.api.runs import whole_checkpoint
from ranklaunch.cli import options
from ranklaunch.errors import InputError, LaunchError
from ranklaunch.store.checkpoints import WEIGHT_SUFFIXES, Checkpoint
from ranklaunch.store.paths import copy_folder
from ranklaunch.submit.handles import open_run


@click.command("checkpoint")
@options.run_argument
@click.option("--best", is_flag=True, help="The best by checkpoints.best, instead of the newest.")
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), help="Copy it to this new folder or .ckpt file."
)
def command(reference: str | None, best: bool, output: Path | None) -> None:
    """Print the folder of the newest whole checkpoint, or copy it out."""
    checkpoint = whole_checkpoint(open_run(reference, ["checkpoints"]), best, options.remark)
    if output:
        _copy(checkpoint, output)
    click.echo(output.absolute() if output else checkpoint.folder)


def _copy(checkpoint: Checkpoint, output: Path) -> None:
    try:
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise InputError(f"{output} exists already. Name a new or empty folder.")
        if output.suffix in WEIGHT_SUFFIXES and not output.is_dir():
            weights = _weights_file(checkpoint, output.suffix)
            output.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(weights, output)
        elif checkpoint.in_place:
            raise InputError(
                f"the checkpoint was not copied, and lies in {checkpoint.folder}. Copy it from there."
            )
        else:
            copy_folder(checkpoint.path, output)
    except OSError as error:
        raise LaunchError(
            f"cannot copy to {output}: {error.strerror or error}. Choose another place."
        ) from None


def _weights_file(checkpoint: Checkpoint, suffix: str) -> Path:
    name = next(iter(checkpoint.weights_files_of(0)), None)
    if checkpoint.parts > 1 or checkpoint.home or name is None or not name.endswith(suffix):
        raise InputError(f"the checkpoint's weights are not one {suffix} file. Give -o a folder.")
    return checkpoint.path / checkpoint.files_of(0)[name].name
