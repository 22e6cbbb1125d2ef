"""Files on a node: finding, listing and hashing them, and a rank's private working folder."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
import shutil
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TypedDict

from ranklaunch.errors import LaunchError
from ranklaunch.node.orders import ProcessOrder

# A larger folder is data: it is linked whole, and so shared between the ranks.
MIRRORED_ENTRIES = 2000
COPIED_BYTES = 256 << 10
CODE_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".cfg", ".ini")

blocks_hashed = 0  # by this process; while it grows, a long wait for files is not in vain


class FileEntry(TypedDict):
    name: str  # relative to the folder that is collected
    source: str
    size: int
    sha256: str


def describe(path: Path, name: str) -> FileEntry:
    global blocks_hashed
    digest, size = hashlib.sha256(), 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
            size += len(block)
            blocks_hashed += 1
    return {"name": name, "source": str(path), "size": size, "sha256": digest.hexdigest()}


def describe_all(named: Iterable[tuple[Path, str]], room: float) -> tuple[list[FileEntry], list[str]]:
    """The files, and what could not be read. One of more than `room` bytes gets no hash."""
    entries: list[FileEntry] = []
    problems = []
    for path, name in named:
        try:
            size = path.stat().st_size
            unread: FileEntry = {"name": name, "source": str(path), "size": size, "sha256": ""}
            entries.append(describe(path, name) if size <= room else unread)
        except OSError as error:
            problems.append(f"{name}: {error.strerror}")
    return entries, problems


def describe_folder(folder: Path, left_out: Callable[[str], None] = lambda name: None) -> list[FileEntry]:
    """With what its links lead to. `left_out` hears of a broken link, a loop, a pipe and the like."""

    def below(parent: Path, above: tuple[Path, ...]) -> Iterator[FileEntry]:
        for path in sorted(parent.iterdir()):
            if path.is_file():
                yield describe(path, str(path.relative_to(folder)))
            elif path.is_dir() and not any(outer.is_relative_to(path.resolve()) for outer in above):
                yield from below(path, (*above, path.resolve()))
            else:
                left_out(str(path.relative_to(folder)))

    return list(below(folder, (folder.resolve(),)))


def read_at(path: str, offset: int, size: int) -> bytes:
    with open(path, "rb") as file:
        return os.pread(file.fileno(), size, offset)


def matching(
    folder: Path, patterns: Iterable[str], skipped: Sequence[str], with_links: bool = False
) -> Iterator[Path]:
    """Files that match, or lie in a folder that matches; never what is under `skipped`."""
    outside = [path for path in skipped if not folder.is_relative_to(path)]
    for pattern in patterns:
        for name in glob.iglob(pattern, root_dir=folder, recursive=True):
            match = folder / name
            for path in match.rglob("*") if match.is_dir() else [match]:
                is_wanted = with_links if path.is_symlink() else path.is_file()
                if is_wanted and not any(map(path.is_relative_to, outside)):
                    yield path


class PrivateFolder:
    """Makes a workdir's files visible in a rank's own folder, and later leaves only what the rank wrote."""

    def __init__(self) -> None:
        self._made: dict[Path, int | None] = {}  # parents first; for a copy, its modification time

    def fill(self, source: Path, target: Path, order: ProcessOrder) -> None:
        self.clear()  # the originals may have changed since the last attempt
        # A write through a link would change the original, for every rank.
        written = set(matching(source, order["written"], order["skipped"]))

        def is_copied(file: Path) -> bool:
            if file in written or file.stat().st_size > COPIED_BYTES:
                return file in written
            data = file.read_bytes() if order["secrets"] else b""
            return not any(os.fsencode(secret) in data for secret in order["secrets"])

        self._fill(source, target, order["skipped"], is_copied)

    def is_untouched_copy(self, path: Path) -> bool:
        return path in self._made and (path.is_symlink() or self._made[path] == path.stat().st_mtime_ns)

    def clear(self) -> None:
        for path in reversed(self._made):
            with contextlib.suppress(OSError):
                if path.is_symlink() or self.is_untouched_copy(path):
                    path.unlink()
                else:
                    path.rmdir()
        self._made = {}

    def _fill(
        self, source: Path, target: Path, skipped: Sequence[str], is_copied: Callable[[Path], bool]
    ) -> None:
        target.mkdir(parents=True, exist_ok=True)
        for entry in source.iterdir():
            own = target / entry.name
            if str(entry) in skipped or entry.name in (".git", "__pycache__") or own.is_symlink():
                continue
            if entry.is_dir() and not entry.is_symlink() and _is_small(entry):
                self._made[own] = None
                self._fill(entry, own, skipped, is_copied)
            elif own.exists() and not _is_outdated_code(own, entry):
                continue
            elif (
                entry.is_file() and not entry.is_symlink() and os.access(entry, os.R_OK) and is_copied(entry)
            ):
                self._made[own] = Path(shutil.copy2(entry, own)).stat().st_mtime_ns
            else:
                own.unlink(missing_ok=True)
                own.symlink_to(entry)
                self._made[own] = None


def _is_outdated_code(copy: Path, original: Path) -> bool:
    """A killed actor leaves its copies behind."""
    is_code = copy.suffix in CODE_SUFFIXES and copy.is_file() and original.is_file()
    return is_code and original.stat().st_mtime > copy.stat().st_mtime


def _is_small(folder: Path) -> bool:
    return os.access(folder, os.R_OK | os.X_OK) and not any(islice(folder.rglob("*"), MIRRORED_ENTRIES, None))


def write_at(path: Path, offset: int, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.seek(offset)
        file.write(data)


def unpack(archive: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with tarfile.open(archive) as tar:
        for member in tar:
            # A link may lead anywhere, but nothing may be written through one.
            if not (folder / member.name).parent.resolve().is_relative_to(folder.resolve()):
                raise LaunchError(f"{archive} holds {member.name}, which leads outside it. Pack it again.")
            (folder / member.name).unlink(missing_ok=True)
            tar.extraction_filter = lambda member, _: member
            tar.extract(member, folder)
