"""Checkpoints that are folders: finding them on this node, offering their files, and making room for one.

The node only says what it sees. The driver joins that with what the others see (`control.saves`).
"""

import contextlib
import glob
import json
import math
import os
import re
import threading
import time
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ranklaunch import files, layouts
from ranklaunch.agent.checkpoints.steps import StepTimes
from ranklaunch.agent.checkpoints.writers import open_for_writing
from ranklaunch.wire.orders import WatchOrder
from ranklaunch.wire.saves import Save, SaveId

QUIET_SECONDS = 0.5  # for a file that a script adds after its trainer's mark
_MARK_SLACK_SECONDS = 0.2  # for the clocks of nodes that share a disk
_LARGEST_POINTER = 1 << 16


class _Version(NamedTuple):
    size: int
    modified: float


class FolderWatch:
    def __init__(self, order: WatchOrder, since: float) -> None:
        """Saves that are older than `since` are another run's."""
        self.steps = StepTimes()
        self._order, self._cwd, self._since = order, Path(order.cwd), since
        self._looking = threading.Lock()
        self._at_the_start = self._scan()
        self._closed_since: dict[SaveId, tuple[object, float]] = {}
        self._held: list[BinaryIO] = []

    def look(self) -> dict[SaveId, Save]:
        with self._looking:
            return self._look()

    def _look(self) -> dict[SaveId, Save]:
        found, before, now = self._scan(), self._closed_since, time.monotonic()
        contents = {id_: (versions, self._pointers(id_, versions)) for id_, versions in found.items()}
        changed = {id_ for id_ in found if before.get(id_, (None,))[0] != contents[id_]}
        being_written = open_for_writing() if changed else set()
        self._closed_since = {
            id_: (contents[id_], now) if id_ in changed else before[id_]
            for id_ in found
            if id_ not in changed or self._is_closed(id_, found[id_], being_written)
        }
        return {
            id_: Save(
                sizes={name: version.size for name, version in versions.items() if name},
                pointers=pointers,
                modified=max(version.modified for version in versions.values()),
                marked_at=max((versions[name].modified for name in self._marks(versions)), default=None),
                is_closed=id_ in self._closed_since,
                is_quiet=id_ in self._closed_since and now - self._closed_since[id_][1] >= QUIET_SECONDS,
                is_new=not versions.items() <= self._at_the_start.get(id_, {}).items(),
                logged_step=self.steps.at(min(version.modified for version in versions.values()) + 0.01),
            )
            for id_, (versions, pointers) in contents.items()
        }

    def offer(self, id_: SaveId, names: Collection[str]) -> list[files.FileEntry]:
        """They stay open until the next offer, so they can be read even if their trainer prunes them."""
        while self._held:
            self._held.pop().close()
        self._held += [open(self._path(id_, name), "rb") for name in names]  # noqa: SIM115
        paths = (Path(f"/proc/self/fd/{file.fileno()}") for file in self._held)
        return [files.describe(path, name) for path, name in zip(paths, names, strict=True)]

    def move_aside(self, folder: str, names: Collection[str], attempt: int) -> str:
        """Out of its trainer's sight. Returns where to."""
        source = self._cwd / folder
        places = [source.with_name(source.name + layouts.TORN_SUFFIX)] if source != self._cwd else []
        for place in (*places, source / layouts.TORN_SUFFIX):
            try:
                for name in names:
                    (target := place / f"before-attempt-{attempt}" / name).parent.mkdir(
                        parents=True, exist_ok=True
                    )
                    with contextlib.suppress(FileNotFoundError):  # a node that shares the disk was first
                        (source / name).rename(target)
                break
            except OSError:  # the folder may be a mount point, or lie in one that we cannot write
                if place.parent == source:
                    raise
        return str(place)

    def make_room(self, home: str, wanted: Mapping[str, tuple[int, str]], attempt: int) -> list[str]:
        """Returns which of the files, given with size and hash, are missing. A wrong one is moved aside."""

        def is_right(path: Path, size: int, sha256: str) -> bool:
            return (
                path.is_file()
                and path.stat().st_size == size
                and files.describe(path, "")["sha256"] == sha256
            )

        missing = [name for name in wanted if not is_right(self._cwd / home / name, *wanted[name])]
        folder = Path(home)
        if wrong := [f"{folder.name}/{name}" for name in missing if (self._cwd / home / name).exists()]:
            self.move_aside(str(folder.parent), wrong, attempt)
        return missing

    def _marks(self, names: Collection[str]) -> list[str]:
        done = self._order.done
        return [name for name in names if (name == done if done else Path(name).name == layouts.SHARD_INDEX)]

    def _is_closed(
        self, id_: SaveId, versions: Mapping[str, _Version], being_written: Collection[str]
    ) -> bool:
        marked_at = max((versions[name].modified for name in self._marks(versions)), default=math.inf)
        covered = (
            versions[name] for name in versions if self._order.done or name.endswith(layouts.SHARD_SUFFIX)
        )
        if any(version.modified > marked_at + _MARK_SLACK_SECONDS for version in covered):
            return False  # the mark is that of an earlier save in the same folder
        paths = [self._path(id_, name) for name in versions]
        return not any(_is_cut_short(path) or os.path.realpath(path) in being_written for path in paths)

    def _path(self, id_: SaveId, name: str) -> Path:
        return self._cwd / id_.folder / name

    def _scan(self) -> dict[SaveId, dict[str, _Version]]:
        found: defaultdict[SaveId, dict[str, _Version]] = defaultdict(dict)
        for folder, is_mindformers in save_folders(self._cwd, self._order.pattern, self._order.done, True):
            if any(map((self._cwd / folder).is_relative_to, self._order.skipped)):
                continue
            for parent, _, names in os.walk(self._cwd / folder):
                for path in (Path(parent, name) for name in names):
                    name = str(path.relative_to(self._cwd / folder))
                    tagged = layouts.MINDFORMERS_FILE.fullmatch(name) if is_mindformers else None
                    with contextlib.suppress(FileNotFoundError):
                        if tagged or not is_mindformers:
                            info = path.stat()
                            id_ = SaveId(folder, tagged[2] if tagged else "")
                            found[id_][name] = _Version(info.st_size, info.st_mtime)
            with contextlib.suppress(FileNotFoundError):
                if not is_mindformers and not found[SaveId(folder)]:  # it has only just been made
                    found[SaveId(folder)][""] = _Version(0, (self._cwd / folder).stat().st_mtime)
        return {
            id_: own for id_, own in found.items() if any(one.modified >= self._since for one in own.values())
        }

    def _pointers(self, id_: SaveId, names: Collection[str]) -> dict[str, str]:
        beside = [f"../{name}"] if (name := layouts.pointer_of(id_.folder)) else []
        wanted = (
            {f"{Path(name).parent}/{layouts.MINDFORMERS_POINTER}" for name in names} if id_.tag else beside
        )
        texts = {}
        for name in wanted:
            with contextlib.suppress(OSError), open(self._path(id_, name), errors="replace") as file:
                if os.fstat(file.fileno()).st_mtime >= self._since:  # else it is another run's
                    texts[name] = file.read(_LARGEST_POINTER)
        return texts


def save_folders(
    cwd: Path, pattern: str, done: str | None, with_empty: bool = False
) -> set[tuple[str, bool]]:
    """The checkpoint folders that the pattern names or leads into; each with whether it is MindFormers'."""

    def within(folder: Path) -> Iterator[tuple[Path, bool]]:
        if layouts.HUGGING_FACE.fullmatch(folder.name) or layouts.pointer_of(folder.name):
            yield folder, False
        elif re.fullmatch(r"rank_\d+", folder.name):
            if any(is_mindformers(path) for path in folder.glob("*")):
                yield folder.parent, True
        elif any(folder.glob(f"*{layouts.SHARD_SUFFIX}")):
            is_inner = not re.search(r"\d", folder.name) and re.search(r"\d", folder.parent.name)
            yield folder.parent if is_inner and folder not in matches else folder, False  # as in step-5/model
        elif with_empty and layouts.NUMBERED_SAVE.fullmatch(folder.name) and not any(folder.glob("*")):
            yield folder, False
        elif not folder.name.endswith(layouts.TORN_SUFFIX):
            for child in folder.glob("*/"):
                yield from within(child) if child.is_dir() and not child.is_symlink() else ()

    def is_mindformers(path: Path) -> bool:
        names_a_rank = re.search(r"rank_\d", pattern)  # then only that rank's files are wanted
        return bool(
            layouts.MINDFORMERS_FILE.fullmatch(f"{path.parent.name}/{path.name}") and not names_a_rank
        )

    pattern_of_folders = pattern if done else re.sub(r"(/\*\*?)+$", "", pattern)
    matches = {cwd / name for name in glob.iglob(pattern_of_folders, root_dir=cwd, recursive=True)}
    found: set[tuple[Path, bool]] = set()
    for match in (match for match in matches if f"{layouts.TORN_SUFFIX}/" not in f"{match}/"):
        if done:
            found.add((match, False) if match.is_dir() else (match.parent, False))
        elif match.is_dir():
            found.update(within(match))
        elif is_mindformers(match) and any(match.parents[1].glob(f"rank_*/{layouts.MINDFORMERS_POINTER}")):
            found.add((match.parents[1], True))
    if done:  # a stray file beside the folders does not make their parent one
        found -= {(folder.parent, False) for folder, _ in found}
    is_absolute = os.path.isabs(pattern)
    return {(str(folder if is_absolute else folder.relative_to(cwd)), tagged) for folder, tagged in found}


def _is_cut_short(path: Path) -> bool:
    """A killed rank's files are closed too, so those that Hugging Face writes last are looked into."""
    try:
        if path.name == "trainer_state.json" and (text := path.read_bytes())[:1] in (b"", b"{"):
            json.loads(text)
        elif path.name.startswith("rng_state") and path.read_bytes()[:2] in (b"", b"P", b"PK"):
            zipfile.ZipFile(path).close()
    except (OSError, ValueError, zipfile.BadZipFile):
        return True
    return False
