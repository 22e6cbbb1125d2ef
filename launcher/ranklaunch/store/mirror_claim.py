"""A driver's hold on its mirror. Every change to the mirror goes through it.

A driver that was cut off from the store looks dead, so the run may have been resumed elsewhere. Each driver
therefore leaves a token in the mirror, and writes only as long as that token is its own.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ranklaunch.errors import LaunchError
from ranklaunch.store.copies import drafted
from ranklaunch.store.objects import Location

_TOKEN_FILE = "driver.claim"


class TakenOver(LaunchError):
    """Another driver writes the mirror now."""


class Claim:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.times_made = 0  # it is made again when the mirror has vanished, with all that was sent
        self._token = secrets.token_hex(16).encode()
        self._is_made = self._is_lost = False
        self._renewing = threading.Lock()
        # A large upload fills all of a client's connections, so small files have a client of their own.
        self._quick = location.fs
        if location.is_bucket:
            self._quick = type(location.fs)(**location.fs.storage_options | {"skip_instance_cache": True})

    def renew(self) -> None:
        with self._renewing:
            if self._is_made:
                with contextlib.suppress(FileNotFoundError):
                    self._is_lost |= self._quick.cat_file(self._remote(_TOKEN_FILE)) != self._token
                    return self._refuse_if_lost()
            self.times_made += 1
            if not self.location.is_bucket:
                os.makedirs(self.location.path, mode=0o700, exist_ok=True)
            self.write(_TOKEN_FILE, self._token)
            self._is_made = True

    def write(self, name: str, data: bytes) -> None:
        """A small file, which does not wait for an `upload`."""
        self._refuse_if_lost()
        if self.location.is_bucket:
            self._quick.pipe_file(self._remote(name), data)
            return
        with self._replacing(name, name) as target:
            target.write(data)

    def upload(self, path: Path, name: str) -> None:
        self._refuse_if_lost()
        if self.location.is_bucket:
            self.location.fs.put_file(str(path), self._remote(name))
            return
        with open(path, "rb") as source, self._replacing(name, "upload") as target:
            shutil.copyfileobj(source, target, 1 << 20)

    def move(self, folder: str, target: str, names: list[str]) -> None:
        """One of the two holds all these files at any time. A bucket copies them in this order."""
        self._refuse_if_lost()
        if not self.location.is_bucket:
            os.rename(self._remote(folder), self._remote(target))
            return
        for name in names:
            self.location.fs.cp_file(self._remote(f"{folder}/{name}"), self._remote(f"{target}/{name}"))

    def remove(self, name: str) -> None:
        self._refuse_if_lost()
        self.location.remove(name)

    @contextlib.contextmanager
    def _replacing(self, name: str, writer: str) -> Iterator[BinaryIO]:
        """In a folder, what a bucket does by itself: a file appears whole, and stays after a power cut."""
        with drafted(Path(self._remote(name)), writer) as draft, open(draft, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def _refuse_if_lost(self) -> None:
        if self._is_lost:
            raise TakenOver(f"another driver has taken over the mirror {self.location.url}")

    def _remote(self, name: str) -> str:
        return f"{self.location.path}/{name}"
