"""Checkpoints on the driver's disk. One counts only once its manifest is in place."""

from __future__ import annotations

import json
import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ranklaunch.errors import LaunchError
from ranklaunch.files import describe
from ranklaunch.layouts import kind_of
from ranklaunch.store import durable
from ranklaunch.store.paths import inside, is_inside

MANIFEST = "manifest.json"
_RENAMED_MANIFEST = "manifest.json.of-the-script"  # where a script's own file of that name is stored
SET_ASIDE, KEPT = "set-aside", "kept"
_WORK_FOLDER = re.compile(rf"\.incoming-.+|\.(pruned|replaced)-(\d+|{SET_ASIDE}|{KEPT})")
WEIGHT_SUFFIXES = (".ckpt", ".safetensors", ".pdparams", ".pt", ".pth")
_NOT_WEIGHTS = re.compile(
    r"(?<![a-z])(opt|optim\w*|adam\w*|scheduler|scaler|rng|training_args)(?![a-z])", re.I
)
INDEX = (
    "in-place.json"  # the one file of a checkpoint that stays where its trainer wrote it, but for pointers
)


@dataclass(frozen=True)
class StoredFile:
    name: str
    size: int
    sha256: str
    origin: str | None = None  # of a watched file: its path in the rank's working folder


@dataclass(frozen=True)
class WatchedSave:
    """What tells a watched folder from later ones."""

    folder: str
    tag: str
    modified: float
    file_count: int


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path
    files: tuple[StoredFile, ...]
    parts: int  # 0 if only the first rank's files are kept, else each rank has a folder
    home: str | None = (
        None  # of a folder that is handed back where it was written: within the workdir, or absolute
    )
    in_place: Mapping[str, int] | None = None  # the sizes of its files in `home`, if they were not copied
    save: WatchedSave | None = None

    @property
    def folder(self) -> Path:
        """Where its files are."""
        return self.path if self.in_place is None else Path(str(self.home))

    def files_of(self, rank: int) -> dict[str, StoredFile]:
        """A rank's files, by the names under which it wrote them."""
        prefix = f"rank_{rank}/" if self.parts else ""
        named = {file.name.removeprefix(prefix): file for file in self.files if file.name.startswith(prefix)}
        return {MANIFEST if name == _RENAMED_MANIFEST else name: file for name, file in named.items()}

    def weights_files_of(self, rank: int) -> list[str]:
        """Those whose names fit best, the largest first."""

        def fit(name: str) -> tuple[bool, ...]:
            base = name.rpartition("/")[2]
            return not _NOT_WEIGHTS.search(base), base.endswith(WEIGHT_SUFFIXES), "best" not in name

        sizes = self.in_place or {name: file.size for name, file in self.files_of(rank).items()}
        best = max(map(fit, sizes), default=None)
        newest = {kind_of(name): name for name in sizes if fit(name) == best}  # they are listed as written
        return sorted(newest.values(), key=lambda name: -sizes[name])

    def damage(self, read_contents: bool) -> str | None:
        for file in self.files:
            path = self.path / file.name
            if not is_inside(self.path, path):
                return f"{file.name} is a link that leads outside the checkpoint"
            try:
                if (size := path.stat().st_size) != file.size:
                    return f"{file.name} has {size} bytes instead of {file.size}"
                if read_contents and describe(path, file.name)["sha256"] != file.sha256:
                    return f"{file.name} does not match its hash"
            except OSError as error:
                return f"{file.name}: {error.strerror}"
        for name, size in (self.in_place or {}).items():
            if not os.path.isfile(path := self.folder / inside(name)) or path.stat().st_size != size:
                return f"{path} is gone or has changed"
        return None


class CheckpointStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def steps(self) -> list[int]:
        names = os.listdir(self.root) if self.root.is_dir() else []
        return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name))

    def whole(self) -> list[Checkpoint]:
        """Oldest first. Sizes are checked, not hashes, so that this stays quick."""
        found = (self.examine(step, read_contents=False) for step in self.steps())
        return [checkpoint for checkpoint in found if isinstance(checkpoint, Checkpoint)]

    def examine(self, step: int, read_contents: bool = True) -> Checkpoint | str:
        """The checkpoint, or what is wrong with it."""
        path = self.root / str(step)
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            files = tuple(
                StoredFile(str(inside(file["name"])), file["size"], file["sha256"], file.get("origin"))
                for file in manifest["files"]
            )
            index = dict(json.loads((path / INDEX).read_bytes())) if manifest.get("in_place") else None
            save = WatchedSave(**manifest["save"]) if "save" in manifest else None
            checkpoint = Checkpoint(step, path, files, manifest["parts"], manifest.get("home"), index, save)
            if not _lists_every_part(checkpoint):
                return "its manifest is incomplete"
            return checkpoint.damage(read_contents) or checkpoint
        except (OSError, ValueError, LookupError, TypeError, RecursionError, LaunchError):
            return "its manifest is missing or unreadable"

    def incoming(self, name: str) -> Path:
        return self.root / inside(f".incoming-{name}")

    @staticmethod
    def stored_name(name: str, rank: int | None) -> str:
        """Where a rank's file lies within the checkpoint. `rank` is None if only one rank's are kept."""
        if rank is not None:
            return f"rank_{rank}/{name}"
        return _RENAMED_MANIFEST if name == MANIFEST else name

    def commit(
        self, incoming: Path, files: Sequence[StoredFile], facts: dict[str, Any], set_aside: bool
    ) -> None:
        """`facts` go into the manifest. The files must be on disk already."""
        listed = [{key: value for key, value in vars(file).items() if value is not None} for file in files]
        manifest = {**facts, "time": time.time(), "files": listed}
        self.put_in_place(incoming, manifest, SET_ASIDE if set_aside else str(facts["step"]))

    def put_in_place(self, incoming: Path, manifest: dict[str, Any], name: str) -> None:
        durable.replace_file(incoming / MANIFEST, json.dumps(manifest, indent=1))
        for folder, _, _ in os.walk(incoming):
            durable.sync(Path(folder))
        final = self.root / inside(name)
        replaced = self.root / f".replaced-{final.name}"
        if final.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            final.rename(replaced)
        incoming.rename(final)
        durable.sync(self.root)
        durable.sync(self.root.parent)  # the root itself may be new
        shutil.rmtree(replaced, ignore_errors=True)

    def prune(self, name: int | str) -> None:
        doomed = self.root / f".pruned-{name}"  # so that no half of a checkpoint is ever in view
        (self.root / str(name)).rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)

    def quarantine(self, step: int, why: str = "damaged") -> Path:
        """A bad checkpoint is moved, not deleted: part of it may still be of use."""
        return (self.root / str(step)).rename(self.root / f"{why}-{step}-{time.time_ns()}")

    def recover(self) -> None:
        """Clear away what an interrupted commit or prune left."""
        for leftover in self.root.glob(".*-*"):
            if not _WORK_FOLDER.fullmatch(leftover.name):
                continue
            final = self.root / leftover.name.removeprefix(".replaced-")
            if not final.exists():
                leftover.rename(final)
            else:
                shutil.rmtree(leftover, ignore_errors=True)


def _lists_every_part(checkpoint: Checkpoint) -> bool:
    if checkpoint.parts == 0:
        return bool(checkpoint.files)
    folders = {file.name.partition("/")[0] for file in checkpoint.files}
    return 0 < len(folders) == checkpoint.parts and all(f"rank_{n}" in folders for n in range(len(folders)))
