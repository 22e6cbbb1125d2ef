"""Sparing a watched file that nothing newer replaces, such as `best.ckpt`, when its checkpoint goes.

Files whose names differ only in numbers are of one kind. The newest of each kind always stays: in its own
checkpoint, or else in `checkpoints/kept`.
"""

from __future__ import annotations

import contextlib
import json
import shutil
import time
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ranklaunch.errors import LaunchError
from ranklaunch.layouts import kind_of
from ranklaunch.store import durable
from ranklaunch.store.checkpoints import KEPT, MANIFEST, SET_ASIDE, CheckpointStore, StoredFile
from ranklaunch.store.paths import inside, is_inside


class _Version(NamedTuple):
    stored_at: float
    folder: str
    path: Path
    entry: dict[str, Any]  # as a manifest lists it


def origin_of(folder: str, name: str, rank: int | None) -> str:
    """The name under which a watched file would be kept."""
    parts = [part for part in PurePosixPath(folder, name).parts if part not in ("/", "..")]
    return "/".join(parts if rank is None else [f"rank_{rank}", *parts])


def spare(store: CheckpointStore, leaving: Collection[str], coming: Iterable[StoredFile] = ()) -> list[str]:
    """Before the folders in `leaving` are pruned or replaced. Returns the names that are newly kept."""
    versions = [v for folder in (*map(str, store.steps()), SET_ASIDE, KEPT) for v in _watched(store, folder)]
    newest = {kind_of(v.entry["origin"]): v for v in sorted(versions, key=lambda version: version.stored_at)}
    replaced = {kind_of(file.origin) for file in coming if file.origin}
    wanted = [v for kind, v in newest.items() if kind not in replaced and v.folder in (*leaving, KEPT)]
    added = [version.entry["origin"] for version in wanted if version.folder != KEPT]
    if not added and len(wanted) == sum(version.folder == KEPT for version in versions):
        return []
    if not wanted:
        store.prune(KEPT)
        return []
    draft, listed = store.incoming(KEPT), []
    shutil.rmtree(draft, ignore_errors=True)
    for version in wanted:
        name = store.stored_name(version.entry["origin"], None)
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        durable.link_or_copy(str(version.path), str(draft / name))
        listed.append(version.entry | {"name": name, "time": version.stored_at})
    store.put_in_place(draft, {"time": time.time(), "parts": 0, "files": listed}, KEPT)
    return added


def _watched(store: CheckpointStore, folder: str) -> list[_Version]:
    home = store.root / folder
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, LaunchError):
        manifest = json.loads((home / MANIFEST).read_bytes())
        found = (
            _Version(float(entry.get("time", manifest["time"])), folder, home / inside(entry["name"]), entry)
            for entry in manifest["files"]
            if "origin" in entry and inside(entry["origin"])
        )
        return [version for version in found if version.path.is_file() and is_inside(home, version.path)]
    return []
