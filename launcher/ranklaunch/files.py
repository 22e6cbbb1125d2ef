"""Finding, hashing, writing and unpacking files, on a node or on the driver."""

from __future__ import annotations

import contextlib
import ctypes
import glob
import hashlib
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypedDict

from ranklaunch.errors import LaunchError

CODE_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".cfg", ".ini")
_PUNCH_HOLE = 0x2 | 0x1  # and keep the size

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


def free_up_to(path: Path, offset: int) -> None:
    """Gives the disk back the start of a file that is only appended to. Not every file system can."""
    with contextlib.suppress(OSError), open(path, "r+b") as file:
        ctypes.CDLL(None).fallocate(file.fileno(), _PUNCH_HOLE, ctypes.c_int64(0), ctypes.c_int64(offset))


def found_by(pattern: str, folder: Path, skipped: Sequence[str] = ()) -> Iterator[str]:
    """As `glob`, but `**` follows no link, such as one to a data set, and enters nothing that is skipped."""
    before, stars, after = f"/{pattern}/".partition("/**/")
    if not stars:
        yield from glob.iglob(pattern, root_dir=folder)
        return
    for top in glob.iglob(f"{before[1:]}/", root_dir=folder) if before else [""]:
        if top and not after:
            yield top
        for parent, inner, _ in os.walk(folder / top):
            inner[:] = [name for name in inner if name[0] != "." and f"{parent}/{name}" not in skipped]
            way = os.path.join(top, os.path.relpath(parent, folder / top))
            below = found_by(after.rstrip("/") or "*", Path(parent), skipped)
            yield from (os.path.normpath(os.path.join(way, name)) for name in below)


def matching(
    folder: Path, patterns: Iterable[str], skipped: Sequence[str], as_outputs: bool = False
) -> Iterator[Path]:
    """Files that match, or lie in a folder that matches; never what is under `skipped`.

    An output that is missed is lost. So `as_outputs`, `**` follows links, and links are listed too.
    """
    outside = [path for path in skipped if not folder.is_relative_to(path)]
    for pattern in patterns:
        everything = glob.iglob(pattern, root_dir=folder, recursive=True)
        for name in everything if as_outputs else found_by(pattern, folder, outside):
            match = folder / name
            is_folder = match.is_dir() and (as_outputs or not (match.is_symlink() and pattern.endswith("**")))
            for path in match.rglob("*") if is_folder else [match]:
                is_wanted = as_outputs if path.is_symlink() else path.is_file()
                if is_wanted and not any(map(path.is_relative_to, outside)):
                    yield path


def write_at(path: Path, offset: int, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.seek(offset)
        file.write(data)


def unpack(archive: Path, folder: Path) -> None:
    """A link may lead anywhere, such as to a data set, but nothing is written through one."""

    def checked(member: tarfile.TarInfo, into: str) -> tarfile.TarInfo:
        return (tarfile.tar_filter if member.issym() else tarfile.data_filter)(member, into)

    folder.mkdir(exist_ok=True)
    try:
        with tarfile.open(archive) as tar:
            tar.extraction_filter = checked  # Pythons without filters ignore this, but refuse `filter=`
            tar.extractall(folder)
    except (tarfile.TarError, EOFError, KeyError, ValueError) as error:
        raise LaunchError(
            f"cannot unpack {archive}: {str(error).partition(chr(10))[0].rstrip(':')}"
        ) from None
