"""Keeping names and links inside their folder, and a folder to its owner."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from ranklaunch.errors import LaunchError


def inside(name: str) -> PurePosixPath:
    """A name from a rank, a manifest or another machine, which must not lead out of its folder."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
        raise LaunchError(f"the file name {name!r} leads outside its folder. Rename the file.")
    return path


def is_inside(folder: Path, path: Path) -> bool:
    """With every link followed."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def leads_out(folder: Path, entry: Path) -> bool:
    """For what a walk of the folder has found, where only the last part of a path can be a link."""
    return entry.is_symlink() and not is_inside(folder, entry)


def entries(folder: Path) -> Iterator[Path]:
    """All that lies below it. Links to folders are not entered."""
    for parent, folders, files in os.walk(folder):
        yield from (Path(parent, name) for name in (*folders, *files))


def copy_folder(source: Path, target: Path, copy_file: Callable[[str, str], object] = shutil.copy2) -> None:
    """Without the links that lead out of it."""

    def left_out(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if leads_out(source, Path(parent, name))]

    shutil.copytree(source, target, ignore=left_out, copy_function=copy_file, dirs_exist_ok=True)


def make_private(folder: Path) -> list[str]:
    """Returns a warning where that cannot be done, as for another user's folder or some mounted stores."""
    try:
        if (mode := folder.stat().st_mode) & 0o077:
            folder.chmod(stat.S_IMODE(mode) & ~0o077)
    except OSError as error:
        return [f"others may read {folder}: it cannot be made private ({error.strerror})"]
    return []
