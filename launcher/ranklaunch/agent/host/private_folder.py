"""A rank's own working folder, for `cwd: per_rank`."""

import contextlib
import os
import shutil
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

from ranklaunch.files import CODE_SUFFIXES, matching
from ranklaunch.wire.orders import ProcessOrder

# A larger folder is data: it is linked whole, and so shared between the ranks.
MIRRORED_ENTRIES = 2000
COPIED_BYTES = 256 << 10


class PrivateFolder:
    """Makes a workdir's files visible in a rank's own folder, and later leaves only what the rank wrote."""

    def __init__(self) -> None:
        self._made: dict[Path, int | None] = {}  # parents first; for a copy, its modification time

    def fill(self, source: Path, target: Path, order: ProcessOrder) -> None:
        self.clear()  # the originals may have changed since the last attempt
        # A write through a link would change the original, for every rank.
        written = set(matching(source, order.written, order.skipped))

        def is_copied(file: Path) -> bool:
            if file in written or file.stat().st_size > COPIED_BYTES:
                return file in written
            data = file.read_bytes() if order.secrets else b""
            return not any(os.fsencode(secret) in data for secret in order.secrets)

        self.make_alike(source, target, order.skipped, is_copied)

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

    def make_alike(
        self, source: Path, target: Path, skipped: Sequence[str], is_copied: Callable[[Path], bool]
    ) -> None:
        target.mkdir(parents=True, exist_ok=True)
        for entry in source.iterdir():
            own = target / entry.name
            if str(entry) in skipped or entry.name in (".git", "__pycache__") or own.is_symlink():
                continue
            is_link = entry.is_symlink()
            if entry.is_dir() and not is_link and _is_small(entry):
                self._made[own] = None
                self.make_alike(entry, own, skipped, is_copied)
            elif own.exists() and not _is_outdated_code(own, entry):
                continue
            elif entry.is_file() and not is_link and os.access(entry, os.R_OK) and is_copied(entry):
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
