"""Collecting the checkpoint files that an unchanged script writes, once they are finished."""

import contextlib
import os
import re
import shutil
import stat
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ranklaunch import files
from ranklaunch.agent.output.step_counter import StepCounter

QUIET_SECONDS = 1.0
_MODEL_CHECKPOINT_NAME = re.compile(r".*-(\d+)_(\d+)(_breakpoint)?")
_TEMPORARY_SUFFIXES = (".tmp", ".partial", ".part")


class _Version(NamedTuple):
    modified: float
    size: int
    sealed: bool  # MindSpore makes a checkpoint read-only when it is done with it


class CheckpointWatch:
    def __init__(self, folder: Path, pattern: str, skipped: Sequence[str], first_step: int) -> None:
        self.matched = False
        self._folder, self._pattern, self._skipped = folder, pattern, skipped
        self._done = self._scan()  # what was there before the start is not this attempt's
        self._closed_since: dict[tuple[Path, _Version], float] = {}
        self._closed_before_signal: set[tuple[Path, _Version]] = set()
        self._steps: deque[tuple[float, int]] = deque(maxlen=10_000)
        self._last_step = first_step
        self._files_of_last_step: dict[Path, _Version] = {}

    def note_step(self, step: int, when: float) -> None:
        self._steps.append((when, step))

    def look_before_signal(self) -> None:
        self.finished_files(None)
        self._closed_before_signal = set(self._closed_since)

    def finished_files(self, exit_code: int | None) -> dict[Path, _Version]:
        """New finished files, oldest first. `exit_code` is None while the script runs."""
        new = {path: version for path, version in self._scan().items() if self._done.get(path) != version}
        self.matched = self.matched or bool(new)
        if new and exit_code is None:
            being_written, now = _open_for_writing(), time.monotonic()
            closed = (entry for entry in new.items() if os.path.realpath(entry[0]) not in being_written)
            self._closed_since = {entry: self._closed_since.get(entry, now) for entry in closed}
        finished = (entry for entry in new.items() if self._is_finished(*entry, exit_code))
        return dict(sorted(finished, key=lambda entry: (entry[1].modified, entry[0])))

    def step_of(self, path: Path, version: _Version, counter: StepCounter) -> int:
        if match := _MODEL_CHECKPOINT_NAME.fullmatch(path.stem):
            return counter.step(int(match[1]), int(match[2]))
        numbers = [int(digits) for digits in re.findall(r"\d{1,15}", path.stem)]
        if not self._steps:
            return numbers[-1] if numbers else self._last_step + 1
        earliest, latest = self._step_at(version.modified - 0.1), self._step_at(version.modified + 0.1)
        named = [number for number in numbers if earliest <= number <= latest + 1]
        return named[-1] if named else self._step_at(version.modified + 0.01)

    def stage(self, path: Path, version: _Version, step: int, staging: Path) -> tuple[Path, str] | None:
        """Copy the file, with the others of its step. None if it changed or vanished meanwhile.

        Returns the copies' folder, and that of the originals within the working folder.
        """
        group = (self._files_of_last_step if step == self._last_step else {}) | {path: version}
        folder = Path(tempfile.mkdtemp(prefix=f"{step}-", suffix=".watched", dir=staging))
        base = Path(os.path.commonpath([member.parent for member in group]))
        for member, expected in list(group.items()):
            copy = folder / member.relative_to(base)
            copy.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(member, copy)
            if _version(member) != expected:
                copy.unlink(missing_ok=True)
                del group[member]
        if path not in group:
            shutil.rmtree(folder)
            return None
        self._done[path] = version
        self._last_step, self._files_of_last_step = step, group
        return folder, os.path.relpath(base, self._folder)

    def _is_finished(self, path: Path, version: _Version, exit_code: int | None) -> bool:
        if exit_code is None:
            since = self._closed_since.get((path, version))
            return since is not None and (version.sealed or time.monotonic() - since >= QUIET_SECONDS)
        # After a crash a closed file proves nothing, but a later step shows that the save had ended.
        moved_on = bool(self._steps) and self._steps[-1][0] > version.modified + 0.05
        # A signal closes the script's files before we hear of its end, so a look in between is misled.
        by_signal = not 0 <= exit_code <= 128
        was_closed = (path, version) in (self._closed_before_signal if by_signal else self._closed_since)
        return exit_code == 0 or version.sealed or was_closed or moved_on

    def _step_at(self, when: float) -> int:
        return next((step for seen, step in reversed(list(self._steps)) if seen <= when), self._last_step)

    def _scan(self) -> dict[Path, _Version]:
        found = files.matching(self._folder, [self._pattern], self._skipped)
        versions = ((path, _version(path)) for path in found if path.suffix not in _TEMPORARY_SUFFIXES)
        return {path: version for path, version in versions if version and version.size}


def _version(path: Path) -> _Version | None:
    try:
        info = path.stat()
    except FileNotFoundError:
        return None
    return _Version(info.st_mtime, info.st_size, not info.st_mode & stat.S_IWUSR)


def _open_for_writing() -> set[str]:
    """Of any process that we may look at, since ranks often share a folder."""
    paths = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    if descriptor.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        paths.add(os.readlink(descriptor))
    return paths
