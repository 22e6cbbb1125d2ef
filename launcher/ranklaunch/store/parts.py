"""Which of a run folder's files are copied elsewhere, and in which order."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from pathlib import Path

EVERYTHING = (
    "events.jsonl",
    "logs",
    "metrics",
    "stacks",
    "checkpoints",
    "outputs",
    "images",
    "tensorboard",
    "rank_table.json",
    "workdir.tar",
)
# Small, replaced whole, and copied last: what they say must already be there.
RECORDS = ("spec.yaml", "start.json", "status.json", "run.json")


def sizes(folder: Path, parts: Collection[str]) -> dict[str, int]:
    found = {}
    for part in parts:
        top = folder / part
        for path in top.rglob("*") if top.is_dir() else [top]:
            name = str(path.relative_to(folder))
            try:
                if path.is_file() and belongs(name, parts):
                    found[name] = os.path.getsize(path)
            except FileNotFoundError:
                continue  # pruned meanwhile
    return found


def belongs(name: str, parts: Collection[str]) -> bool:
    top, _, rest = name.partition("/")
    is_unfinished = top in ("checkpoints", "stacks") and rest.startswith((".", "damaged-"))
    return top in parts and not is_unfinished and "/.incoming-" not in name


def in_order(names: Iterable[str]) -> list[str]:
    """A manifest after its files, and an index after its log."""
    return sorted(names, key=lambda name: (name.endswith(("/manifest.json", ".index")), name))
