"""Which of a run folder's files are copied elsewhere, and in which order."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ranklaunch.errors import LaunchError
from ranklaunch.store.paths import entries, leads_out

EVERYTHING = (
    "events.jsonl",
    "diagnostic.log",
    "logs",
    "metrics",
    "stacks",
    "checkpoints",
    "outputs",
    "images",
    "tensorboard",
    "provenance",
    "rank_table.json",
    "workdir.tar",
)
# Small and replaced whole. The last one makes a folder a run.
RECORDS = ("spec.yaml", "start.json", "status.json", "run.json")
_ONLY_HERE = ("driver.lock", "driver.log", "requests", "work", "workdir")
_MANIFEST = re.compile(r"checkpoints/[^/]+/manifest\.json")


def sizes(folder: Path, parts: Collection[str]) -> dict[str, int]:
    found = {}
    for home, path in _entries(folder, parts):
        name = str(path.relative_to(folder))
        try:
            if path.is_file() and belongs(name, parts) and not leads_out(home, path):
                found[name] = os.path.getsize(path)
        except FileNotFoundError:
            continue  # pruned meanwhile
    return found


def record_file(folder: Path, name: str) -> Path:
    """One of the `RECORDS`, without which a copy would be no run."""
    _refuse_link(folder, folder / name)
    return folder / name


def records(folder: Path) -> dict[str, bytes]:
    """Read before the files and written after them, so that a copy that shows an ended run has them all."""
    return {name: record_file(folder, name).read_bytes() for name in RECORDS}


def refuse_links_that_lead_out(folder: Path) -> None:
    """Before a driver writes. A checkpoint with such a link only counts as damaged."""
    for home, path in _entries(folder, [part for part in EVERYTHING if part != "checkpoints"]):
        _refuse_link(home, path)
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name in (*RECORDS, *_ONLY_HERE):
            _refuse_link(folder, path)


def _entries(folder: Path, parts: Collection[str]) -> Iterator[tuple[Path, Path]]:
    """Each with the folder that it must stay in. The owner may have moved a whole part to another disk."""
    for part in parts:
        top = folder / part
        yield from ((top, path) for path in entries(top)) if top.is_dir() else [(folder, top)]


def _refuse_link(folder: Path, path: Path) -> None:
    if leads_out(folder, path):
        raise LaunchError(
            f"{path} is a link that leads outside {folder}. Replace it with a copy, or remove it."
        )


def belongs(name: str, parts: Collection[str]) -> bool:
    top, _, rest = name.partition("/")
    is_unfinished = top in ("checkpoints", "stacks") and rest.startswith((".", "damaged-", "nan-"))
    return top in parts and not is_unfinished and "/.incoming-" not in name


def in_order(names: Iterable[str]) -> list[str]:
    """An index after its log, and a checkpoint's manifest after all its files."""
    return sorted(names, key=lambda name: (bool(_MANIFEST.fullmatch(name)), name.endswith(".index"), name))
