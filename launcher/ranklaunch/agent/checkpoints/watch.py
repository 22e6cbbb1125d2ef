"""Collecting the checkpoint files that an unchanged script writes, once they are finished, save by save."""

import contextlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ranklaunch import files
from ranklaunch.agent.checkpoints.finding import save_folders
from ranklaunch.agent.checkpoints.steps import StepTimes, epoch_and_position
from ranklaunch.agent.checkpoints.writers import open_for_writing
from ranklaunch.agent.output.step_counter import StepCounter
from ranklaunch.layouts import MINDFORMERS_FILE, kind_of
from ranklaunch.wire.orders import WatchOrder

QUIET_SECONDS = 1.0
_SAME_SAVE_SECONDS = 0.5  # between numbered files that nothing else tells apart
_TEMPORARY_SUFFIXES = (".tmp", ".partial", ".part")


class _Version(NamedTuple):
    modified: float
    size: int
    sealed: bool  # MindSpore makes a checkpoint read-only when it is done with it


@dataclass
class Save:
    """Files that were written together."""

    step: int
    files: dict[Path, _Version]  # oldest first
    usual_size: int  # of the saves before it
    is_staged: bool = False

    @property
    def size(self) -> int:
        return _counted(self.files)


class CheckpointWatch:
    def __init__(self, order: WatchOrder, first_step: int = 0, handed_back: str | None = None) -> None:
        self.matched = self.counts_saves = False  # the latter once a file's step could not be told
        self.order, self.steps, self._folder = order, StepTimes(first_step), Path(order.cwd)
        self._done = self._scan()  # what was there before the start is not this attempt's
        self._closed_since: dict[tuple[Path, _Version], float] = {}
        self._closed_before_signal: set[tuple[Path, _Version]] = set()
        earlier = (
            filter(Path.is_file, Path(handed_back).rglob("*")) if handed_back and not order.in_place else ()
        )
        self._first_step, self._first_size = first_step, _counted(earlier)
        self._size_before = 0
        self._saves: list[Save] = []  # the last, and those that are not staged yet

    def look_before_signal(self) -> None:
        self.finished_files(None)
        self._closed_before_signal = set(self._closed_since)

    def finished_files(self, exit_code: int | None) -> dict[Path, _Version]:
        """New finished files, oldest first. `exit_code` is None while the script runs."""
        new = {path: version for path, version in self._scan().items() if self._done.get(path) != version}
        self.matched = self.matched or bool(new)
        if new and exit_code is None:
            being_written, now = open_for_writing(), time.monotonic()
            closed = (entry for entry in new.items() if os.path.realpath(entry[0]) not in being_written)
            self._closed_since = {entry: self._closed_since.get(entry, now) for entry in closed}
        finished = (entry for entry in new.items() if self._is_finished(*entry, exit_code))
        return dict(sorted(finished, key=lambda entry: (entry[1].modified, entry[0])))

    def saves_to_stage(self, exit_code: int | None, counter: StepCounter) -> list[Save]:
        """Oldest first. One with fewer files than usual waits until the script has gone on."""
        for path, version in self.finished_files(exit_code).items():
            self._add(path, version, counter)
        self._saves[:-1] = [save for save in self._saves[:-1] if not save.is_staged]
        return [
            save
            for save in self._saves
            if not save.is_staged and (exit_code == 0 or save is not self.held_back)
        ]

    @property
    def held_back(self) -> Save | None:
        last = self._saves[-1] if self._saves else None
        if last and not last.is_staged and last.size < last.usual_size:
            return None if self.steps.has_moved_on_since([*last.files.values()][-1].modified) else last
        return None

    def stage(self, save: Save, staging: Path) -> tuple[Path, str, list[str]] | None:
        """Returns the copies' folder, that of the originals within the working folder, and their names.

        None if the script has changed or pruned too many of them meanwhile.
        """
        save.is_staged, base = True, Path(os.path.commonpath([path.parent for path in save.files]))
        folder = base if self.order.in_place else Path(tempfile.mkdtemp(".watched", f"{save.step}-", staging))
        whole = []
        for path, version in save.files.items():
            (copy := folder / path.relative_to(base)).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError, shutil.SameFileError):
                shutil.copyfile(path, copy)
            if _version(path) == version:
                whole.append(path)
        if whole and _counted(whole) >= min(save.size, save.usual_size):
            return (
                folder,
                os.path.relpath(base, self._folder),
                [str(path.relative_to(base)) for path in whole],
            )
        if folder != base:
            shutil.rmtree(folder)
        return None

    def _add(self, path: Path, version: _Version, counter: StepCounter) -> None:
        self._done[path] = version
        by_epoch = counter.step(*place) if (place := epoch_and_position(path.stem)) else None
        step = self.steps.of_file(path.stem, version.modified, by_epoch)
        last = self._saves[-1] if self._saves else None
        if last and self._belongs_to(last, path, version, step):
            last.files[path], last.step, last.is_staged = version, max(last.step, step or 0), False
            return
        self.counts_saves = self.counts_saves or (
            step is None and bool(last) and any(map(str.isdigit, path.stem))
        )
        floor = last.step if last else self._first_step
        step = (
            floor + 1 if step is None else max(step, floor if last else 0)
        )  # they are in the order of writing
        usual_size = min(last.size, self._size_before or last.size) if last else self._first_size
        self._size_before = last.size if last else self._first_size
        self._saves.append(Save(step, {path: version}, usual_size))

    def _belongs_to(self, save: Save, path: Path, version: _Version, step: int | None) -> bool:
        before = [*save.files.values()][-1].modified
        if path in save.files or step == save.step:
            return path not in save.files
        if kind_of(str(path)) in {kind_of(str(other)) for other in save.files}:
            return step is None and version.modified - before < _SAME_SAVE_SECONDS
        return step is None or self.steps.at(before) == self.steps.at(version.modified)

    def _is_finished(self, path: Path, version: _Version, exit_code: int | None) -> bool:
        if exit_code is None:
            since = self._closed_since.get((path, version))
            may_get_a_pointer = MINDFORMERS_FILE.fullmatch(f"{path.parent.name}/{path.name}")
            return since is not None and (
                (version.sealed and not may_get_a_pointer) or time.monotonic() - since >= QUIET_SECONDS
            )
        # After a crash a closed file proves nothing, but a later step shows that the save had ended.
        moved_on = self.steps.has_moved_on_since(version.modified)
        # A signal closes the script's files before we hear of its end, so a look in between is misled.
        by_signal = not 0 <= exit_code <= 128
        was_closed = (path, version) in (self._closed_before_signal if by_signal else self._closed_since)
        return exit_code == 0 or version.sealed or was_closed or moved_on

    def _scan(self) -> dict[Path, _Version]:
        order = self.order
        folders = [self._folder / name for name, _ in save_folders(order)] if order.may_be_folders else []
        with contextlib.suppress(FileNotFoundError):
            if has_saves := any(folder.stat().st_ctime >= order.since for folder in folders):
                self.matched = True
            if has_saves or order.done:
                return {}  # they are the agents' to watch
        found = files.matching(self._folder, [order.pattern], [*order.skipped, *map(str, folders)])
        versions = ((path, _version(path)) for path in found if path.suffix not in _TEMPORARY_SUFFIXES)
        return {path: version for path, version in versions if version and version.size}


def _counted(paths: Iterable[Path]) -> int:
    """A best file comes with only some saves."""
    return sum("best" not in path.name for path in paths)


def _version(path: Path) -> _Version | None:
    try:
        info = path.stat()
    except FileNotFoundError:
        return None
    return _Version(info.st_mtime, info.st_size, not info.st_mode & stat.S_IWUSR)
