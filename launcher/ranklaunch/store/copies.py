"""Keeping a local copy of a run's files true.

A size does not tell two versions of a file apart. So a source names each file's version, and the copy notes
which version it holds.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

from ranklaunch.store import parts
from ranklaunch.store.checkpoints import MANIFEST
from ranklaunch.store.durable import replace_file
from ranklaunch.store.paths import inside

Listing = dict[str, tuple[int, str]]  # by name: size and version
Fetch = Callable[[str, Path], object]

VERSIONS_FILE = ".versions.json"
_ONLY_GROWING = ("logs", "metrics", "tensorboard")  # each attempt has files of its own
_PASSES = 3


def listing(folder: Path, wanted: Collection[str]) -> Listing:
    """Of a run's own folder. A file that only grows keeps its version."""
    # Before the files, so that a checkpoint that is replaced meanwhile fails `is_version`.
    manifests = folder.glob(f"checkpoints/*/{MANIFEST}") if "checkpoints" in wanted else ()
    of_checkpoint = {f"checkpoints/{path.parent.name}": _version_of_manifest(path) for path in manifests}

    def version(name: str) -> str:
        if name.partition("/")[0] in _ONLY_GROWING and name != "metrics/summary.json":
            return "growing"
        if name == "events.jsonl":  # a power cut may take its end, where the next driver writes on
            return stamp(folder / "start.json")
        return of_checkpoint.get(checkpoint_of(name)) or stamp(folder / name)

    return {name: (size, version(name)) for name, size in parts.sizes(folder, wanted).items()}


def stamp(path: Path) -> str:
    """Changes when the file does. Short, since a question to a Ray head carries one for each file."""
    try:
        info = path.stat()
    except FileNotFoundError:
        return "gone"
    return f"{zlib.crc32(repr((info.st_ino, info.st_size, info.st_mtime_ns)).encode()):x}"


def checkpoint_version(manifest: bytes) -> str:
    """That of all its files, and the same wherever the checkpoint lies."""
    return hashlib.sha256(manifest).hexdigest()[:16]


def is_version(checkpoint: Path, version: str) -> bool:
    return _version_of_manifest(checkpoint / MANIFEST) == version


def checkpoint_of(name: str) -> str:
    return "/".join(name.split("/")[:2])


def step_of(checkpoint: str) -> int:
    """-1 for a folder that has a name instead, such as `set-aside`."""
    name = checkpoint.removeprefix("checkpoints/")
    return int(name) if name.isdecimal() else -1


def whole_checkpoints(files: Listing) -> dict[str, Listing]:
    """The files of each folder that has its manifest, the newest first."""
    found: defaultdict[str, Listing] = defaultdict(dict)
    for name, facts in files.items():
        if name.startswith("checkpoints/") and f"{checkpoint_of(name)}/{MANIFEST}" in files:
            found[checkpoint_of(name)][name] = facts
    return {checkpoint: found[checkpoint] for checkpoint in sorted(found, key=step_of, reverse=True)}


def held(copy: Path, wanted: Collection[str]) -> Listing:
    """What a copy has. Each file is the noted version, or the beginning of it."""
    versions = _noted_versions(copy)
    return {name: (size, versions.get(name, "")) for name, size in parts.sizes(copy, wanted).items()}


def note_versions(copy: Path, versions: Mapping[str, str]) -> None:
    noted = _noted_versions(copy)
    if not versions.items() <= noted.items():
        remaining = {name: version for name, version in noted.items() if os.path.exists(copy / name)}
        replace_file(copy / VERSIONS_FILE, json.dumps(remaining | dict(versions)), sync=False)


def remove(copy: Path, names: Iterable[str]) -> None:
    """With the folders that this leaves empty, since an empty one would count as a damaged checkpoint."""
    for name in map(inside, names):
        (copy / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for parent in name.parents[:-2]:
                (copy / parent).rmdir()


def refresh(copy: Path, wanted: Collection[str], list_source: Callable[[], Listing], fetch: Fetch) -> None:
    """Fetch the files that differ, and drop the checkpoints that the source has pruned."""
    for _ in range(_PASSES):  # a live run may prune or replace a checkpoint that is on its way
        files, have = list_source(), held(copy, wanted)
        checkpoints = whole_checkpoints(files)
        _fetch(
            copy, {name: files[name] for name in files if checkpoint_of(name) not in checkpoints}, have, fetch
        )
        copied = [
            name for name in checkpoints if _fetch_checkpoint(copy, name, checkpoints[name], have, fetch)
        ]
        if len(copied) == len(checkpoints):
            break
    # A mirror may lag behind what came from a cluster that is now gone, so later steps stay.
    newest, have = max(map(step_of, copied), default=-1), held(copy, wanted)
    later = {checkpoint for checkpoint in whole_checkpoints(have) if step_of(checkpoint) > newest}
    others = (name for name in have if name.startswith("checkpoints/") and name not in files)
    remove(copy, [name for name in others if checkpoint_of(name) not in later])


@contextlib.contextmanager
def drafted(path: Path, writer: str) -> Iterator[Path]:
    """Where to write a file that no reader must see half of. Each `writer` works on one at a time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".incoming-{writer}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_records(copy: Path, records: Mapping[str, bytes]) -> None:
    for name in parts.RECORDS:
        with drafted(copy / name, str(os.getpid())) as draft:
            draft.write_bytes(records[name])


def _fetch_checkpoint(copy: Path, checkpoint: str, files: Listing, have: Listing, fetch: Fetch) -> bool:
    """The manifest comes last, and so shows whether the files before it belong to it."""
    manifest = f"{checkpoint}/{MANIFEST}"
    if _fetch(copy, files, have, fetch) and is_version(copy / checkpoint, files[manifest][1]):
        return True
    remove(copy, {*files, *(name for name in have if checkpoint_of(name) == checkpoint)})
    return False


def _fetch(copy: Path, files: Listing, have: Listing, fetch: Fetch) -> bool:
    """Whether all were still there."""
    due, fetched = [name for name in parts.in_order(files) if have.get(name) != files[name]], {}
    try:
        for name in due:
            with contextlib.suppress(FileNotFoundError):
                with drafted(copy / inside(name), str(os.getpid())) as draft:
                    fetch(name, draft)
                fetched[name] = files[name][1]
    finally:
        note_versions(copy, fetched)
    return len(fetched) == len(due)


def _version_of_manifest(path: Path) -> str | None:
    try:
        return checkpoint_version(path.read_bytes()) if path.is_file() else None
    except FileNotFoundError:
        return None


def _noted_versions(copy: Path) -> dict[str, str]:
    try:
        versions = json.loads((copy / VERSIONS_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}  # so all is fetched again
    return versions if isinstance(versions, dict) else {}
