"""What `launch clean` may delete: only what a run has written into its folder, and the inputs' cache."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from ranklaunch.store import parts
from ranklaunch.store.run import RunFolder

_BESIDES = ("driver.log", "driver.lock", "driver.claim", "requests", "work", "workdir", "submission.json")
_HIDDEN = (".reserve", ".mirroring", ".versions.json")
_CACHE_ENTRY = re.compile("[0-9a-f]{24}")


def own_entries(run: RunFolder) -> list[Path]:
    """The records come last, so that a run that is half deleted can still be found."""
    names = (*parts.EVERYTHING, *_BESIDES, *_HIDDEN, *parts.RECORDS)
    return [run.path / name for name in names if os.path.lexists(run.path / name)]


def cached_inputs(cache: Path) -> list[Path]:
    return sorted(entry for entry in cache.glob("*") if _CACHE_ENTRY.fullmatch(entry.name))


def size_of(paths: Iterable[Path]) -> int:
    """On the disk. A link counts for nothing, and a file with several names once."""
    sizes = {}
    for path in (inner for top in paths for inner in _within(top)):
        with contextlib.suppress(OSError):
            info = os.lstat(path)
            sizes[info.st_dev, info.st_ino] = info.st_blocks * 512
    return sum(sizes.values())


def delete(paths: Iterable[Path]) -> None:
    """What a link leads to stays."""
    for path in paths:
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        else:
            shutil.rmtree(path)


def _within(top: Path) -> Iterator[str]:
    yield str(top)
    for folder, _, names in () if top.is_symlink() else os.walk(top):
        yield from (os.path.join(folder, name) for name in names)
