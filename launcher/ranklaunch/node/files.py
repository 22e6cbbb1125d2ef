"""Files on a node: finding, listing and hashing them, and a rank's private working folder."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TypedDict

# A larger folder is data: it is linked whole, and so shared between the ranks.
MIRRORED_ENTRIES = 2000


class FileEntry(TypedDict):
    name: str  # relative to the folder that is collected
    source: str
    size: int
    sha256: str


def describe(path: Path, name: str) -> FileEntry:
    digest, size = hashlib.sha256(), 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
            size += len(block)
    return {"name": name, "source": str(path), "size": size, "sha256": digest.hexdigest()}


def describe_folder(folder: Path) -> list[FileEntry]:
    return [
        describe(path, str(path.relative_to(folder))) for path in sorted(folder.rglob("*")) if path.is_file()
    ]


def matching(folder: Path, patterns: Iterable[str], skipped: Sequence[str]) -> Iterator[Path]:
    """Files that match, or lie in a folder that matches; never links, nor what is under `skipped`."""
    outside = [path for path in skipped if not folder.is_relative_to(path)]
    for pattern in patterns:
        for name in glob.iglob(pattern, root_dir=folder, recursive=True):
            match = folder / name
            for path in match.rglob("*") if match.is_dir() else [match]:
                if path.is_file() and not path.is_symlink() and not any(map(path.is_relative_to, outside)):
                    yield path


def mirror(source: Path, target: Path, skipped: Sequence[str]) -> list[Path]:
    """Make `source`'s files visible in `target` through links. Returns what was made, parents first."""
    made = []
    target.mkdir(parents=True, exist_ok=True)
    for entry in source.iterdir():
        copy = target / entry.name
        if str(entry) in skipped or entry.name in (".git", "__pycache__") or copy.is_symlink():
            continue
        if entry.is_dir() and not entry.is_symlink() and _is_small(entry):
            made += [copy, *mirror(entry, copy, skipped)]
        elif not copy.exists():
            copy.symlink_to(entry)
            made.append(copy)
    return made


def remove_mirror(made: Sequence[Path]) -> None:
    """Leave only what the rank wrote."""
    for path in reversed(made):
        with contextlib.suppress(OSError):
            if path.is_symlink():
                path.unlink()
            else:
                path.rmdir()


def _is_small(folder: Path) -> bool:
    return os.access(folder, os.R_OK | os.X_OK) and not any(islice(folder.rglob("*"), MIRRORED_ENTRIES, None))
