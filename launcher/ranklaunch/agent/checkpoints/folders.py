"""Checkpoints that are folders: looking at them on this node, offering their files, and making room for one.

The node only says what it sees. The driver joins that with what the others see (`control.saves`).
"""

import contextlib
import json
import math
import os
import threading
import time
import zipfile
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ranklaunch import files, layouts
from ranklaunch.agent.checkpoints.finding import save_folders
from ranklaunch.agent.checkpoints.steps import StepTimes
from ranklaunch.agent.checkpoints.writers import open_for_writing
from ranklaunch.wire.orders import WatchOrder
from ranklaunch.wire.saves import Save, SaveId

QUIET_SECONDS = 0.5  # for a file that a script adds after its trainer's mark
_MARK_SLACK_SECONDS = 0.2  # for the clocks of nodes that share a disk
_UNREADABLE = -1  # as a size
_LARGEST_POINTER = 1 << 16


class _Version(NamedTuple):
    size: int
    modified: float


class FolderWatch:
    def __init__(self, order: WatchOrder) -> None:
        self.steps = StepTimes()
        self._order, self._cwd = order, Path(order.cwd)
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
        saves = {}
        for id_, (versions, pointers) in contents.items():
            fresh, marks = self._fresh(id_, versions), self._marks(versions)
            saves[id_] = Save(
                sizes={name: version.size for name, version in versions.items() if name},
                fresh=fresh,
                pointers=pointers,
                modified=max(version.modified for version in versions.values()),
                has_mark=bool(marks),
                marked_at=max((versions[name].modified for name in marks & fresh), default=None),
                is_closed=id_ in self._closed_since,
                is_quiet=id_ in self._closed_since and now - self._closed_since[id_][1] >= QUIET_SECONDS,
                logged_step=self.steps.at(min(versions[name].modified for name in fresh or versions) + 0.01),
            )
        return saves

    def own_files(self) -> set[Path]:
        """Those of this run's saves, with the files that point to them."""
        named = ((id_, [*own, *self._pointers(id_, own)]) for id_, own in self._scan().items())
        return {Path(os.path.normpath(self._path(id_, name))) for id_, names in named for name in names}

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
        if wrong := [name for name in missing if (self._cwd / home / name).exists()]:
            if (folder := Path(home)).name[-1:].isdigit():  # one of several, among which nothing else may lie
                home, wrong = str(folder.parent), [f"{folder.name}/{name}" for name in wrong]
            self.move_aside(home, wrong, attempt)
        return missing

    def _fresh(self, id_: SaveId, versions: Mapping[str, _Version]) -> set[str]:
        return {name for name, _ in versions.items() - self._at_the_start.get(id_, {}).items()}

    def _marks(self, names: Collection[str]) -> set[str]:
        done = self._order.done
        return {name for name in names if (name == done if done else Path(name).name in layouts.MARKS)}

    def _is_closed(
        self, id_: SaveId, versions: Mapping[str, _Version], being_written: Collection[str]
    ) -> bool:
        # A mark that was handed back says nothing here of a new save: the new one may be on another node.
        marks = self._marks(self._fresh(id_, versions) or versions)
        marked_at = max((versions[name].modified for name in marks), default=math.inf)
        covered = (
            versions[name] for name in versions if self._order.done or layouts.BEFORE_THE_MARK.search(name)
        )
        if any(version.modified > marked_at + _MARK_SLACK_SECONDS for version in covered):
            return False  # the mark is that of an earlier save in the same folder
        if _UNREADABLE in (version.size for version in versions.values()):
            return False
        paths = [self._path(id_, name) for name in versions]
        return not any(_is_cut_short(path) or os.path.realpath(path) in being_written for path in paths)

    def _path(self, id_: SaveId, name: str) -> Path:
        return self._cwd / id_.folder / name

    def _scan(self) -> dict[SaveId, dict[str, _Version]]:
        found: defaultdict[SaveId, dict[str, _Version]] = defaultdict(dict)
        for folder, is_mindformers in save_folders(self._order):
            root = self._cwd / folder
            paths = [Path(parent, name) for parent, _, names in os.walk(root) for name in names]
            for path in paths or [root]:  # an empty one would mislead its trainer too
                name = str(path.relative_to(root)) if paths else ""
                tagged = layouts.MINDFORMERS_FILE.fullmatch(name) if is_mindformers else None
                if (tagged or not is_mindformers) and (version := self._version(path)):
                    found[SaveId(folder, tagged[2] if tagged else "")][name] = version
        return found

    def _version(self, path: Path) -> _Version | None:
        """None if it is gone, or another run's."""
        try:
            info = path.stat()
        except OSError as error:
            return None if isinstance(error, FileNotFoundError) else _Version(_UNREADABLE, 0)
        return _Version(info.st_size, info.st_mtime) if info.st_ctime >= self._order.since else None

    def _pointers(self, id_: SaveId, names: Collection[str]) -> dict[str, str]:
        beside = [f"../{name}"] if (name := layouts.pointer_of(id_.folder)) else []
        wanted = (
            {f"{Path(name).parent}/{layouts.MINDFORMERS_POINTER}" for name in names} if id_.tag else beside
        )
        texts = {}
        for name in wanted:
            with contextlib.suppress(OSError), open(self._path(id_, name), errors="replace") as file:
                if os.fstat(file.fileno()).st_mtime >= self._order.since:  # else it is another run's
                    texts[name] = file.read(_LARGEST_POINTER)
        return texts


def _is_cut_short(path: Path) -> bool:
    """A killed rank's files are closed too, so those that Hugging Face writes last are looked into."""
    try:
        if path.name == layouts.TRAINER_STATE and (text := path.read_bytes())[:1] in (b"", b"{"):
            json.loads(text)
        elif path.name.startswith("rng_state") and path.read_bytes()[:2] in (b"", b"P", b"PK"):
            zipfile.ZipFile(path).close()
    except (OSError, ValueError, zipfile.BadZipFile):
        return True
    return False
