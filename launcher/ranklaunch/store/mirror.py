"""A copy of the run folder in an object store, kept up while the run goes on."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Collection
from pathlib import Path

from ranklaunch.store import parts
from ranklaunch.store.checkpoints import MANIFEST
from ranklaunch.store.durable import link_or_copy
from ranklaunch.store.objects import Location
from ranklaunch.store.paths import copy_folder, inside
from ranklaunch.store.run import RunFolder, parsed_record

# An object cannot be appended to, so a growing file is sent again, and the larger the more rarely.
_RESEND_BYTES_A_SECOND = 1 << 20
_PLAIN_PARTS = [part for part in parts.EVERYTHING if part != "checkpoints"]


def mirror_url(storage: str, run_id: str) -> str:
    return f"{storage.rstrip('/')}/{inside(run_id)}"


class Mirror:
    def __init__(self, run: RunFolder, location: Location) -> None:
        self._run, self.location = run, location
        self._sent: dict[str, tuple[tuple[int, int], float]] = {}  # by name: its version, and when
        self._manifests: dict[str, bytes] | None = None  # of the checkpoints in the store, by folder

    def push(self, everything: bool) -> None:
        """Without `everything`, large files that were sent a short while ago wait."""
        with self.location.explained("write to"):
            if not self.location.is_bucket:
                os.makedirs(self.location.path, mode=0o700, exist_ok=True)
            self._push_checkpoints()
            names = parts.in_order(parts.sizes(self._run.path, _PLAIN_PARTS))
            for name in (*names, *parts.RECORDS):
                self._push_file(name, everything)

    def _push_checkpoints(self) -> None:
        if self._manifests is None:
            self._manifests = self._manifests_in_store()
        local = [name for name in parts.sizes(self._run.path, ["checkpoints"]) if _is_manifest(name)]
        folders = sorted((os.path.dirname(name) for name in local), key=lambda name: (len(name), name))
        complete = [self._push_checkpoint(folder, self._manifests) for folder in reversed(folders)]
        # Only once those that replace them are there.
        for folder in set(self._manifests) - set(folders) if complete and all(complete) else ():
            self._remove(folder)
            del self._manifests[folder]

    def _push_checkpoint(self, folder: str, in_store: dict[str, bytes]) -> bool:
        held = self._run.path / ".mirroring"
        shutil.rmtree(held, ignore_errors=True)
        try:
            if (self._run.path / folder / MANIFEST).read_bytes() == in_store.get(folder):
                return True
            # Links keep the files while a slow upload outlasts their pruning.
            copy_folder(self._run.path / folder, held, link_or_copy)
            manifest = (self._run.path / folder / MANIFEST).read_bytes()
        except (FileNotFoundError, shutil.Error):
            return False  # pruned just now
        try:
            if folder in in_store:
                self._remove(folder)
            in_store[folder] = b""  # begun, so that an interrupted upload is cleared away too
            for path in held.rglob("*"):
                if path.is_file() and path != held / MANIFEST:
                    self.location.fs.put_file(str(path), self._remote(f"{folder}/{path.relative_to(held)}"))
            self.location.fs.put_file(str(held / MANIFEST), self._remote(f"{folder}/{MANIFEST}"))
            in_store[folder] = (held / MANIFEST).read_bytes()
            return in_store[folder] == manifest
        finally:
            shutil.rmtree(held, ignore_errors=True)

    def _push_file(self, name: str, everything: bool) -> None:
        path = self._run.path / name
        info = path.stat()
        version = info.st_size, info.st_mtime_ns
        sent, when = self._sent.get(name, (None, -float("inf")))
        if version == sent or (
            not everything and time.monotonic() - when < info.st_size / _RESEND_BYTES_A_SECOND
        ):
            return
        with open(path, "rb") as source, self.location.fs.open(self._remote(name), "wb") as target:
            shutil.copyfileobj(source, target)
        self._sent[name] = version, time.monotonic()

    def _manifests_in_store(self) -> dict[str, bytes]:
        names = [name for name in self.location.files() if name.startswith("checkpoints/")]
        found = {"/".join(name.split("/")[:2]): b"" for name in names}
        manifests = filter(_is_manifest, names)
        return found | {
            os.path.dirname(name): self.location.fs.cat_file(self._remote(name)) for name in manifests
        }

    def _remove(self, folder: str) -> None:
        for path in (f"{folder}/{MANIFEST}", folder):
            with contextlib.suppress(FileNotFoundError):
                self.location.fs.rm(self._remote(path), recursive=True)

    def _remote(self, name: str) -> str:
        return f"{self.location.path}/{name}"


def download(location: Location, folder: Path, wanted: Collection[str]) -> dict[str, int]:
    """Bring the records and the wanted parts up to date. Returns the sizes of all files in the store."""
    with location.explained("read"):
        parsed_record(_record(location, "run.json"), location.url)  # first: another format has other files
        records = {name: _record(location, name) for name in parts.RECORDS}
        remote = {name: info["size"] for name, info in location.files().items() if not info.get("islink")}
        local = parts.sizes(folder, wanted)
        for name in parts.in_order(name for name in remote if parts.belongs(name, wanted)):
            is_uncommitted = name.startswith("checkpoints/") and _manifest_of(name) not in remote
            if remote[name] != local.get(name) and not is_uncommitted:
                target = folder / inside(name)
                target.parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileNotFoundError):  # pruned meanwhile
                    location.fs.get_file(f"{location.path}/{name}", str(target))
        for name, data in records.items():
            (folder / name).write_bytes(data)
        return remote


def committed_steps(names: Collection[str]) -> list[int]:
    folders = (name.split("/")[1] for name in names if _is_manifest(name))
    return sorted(int(folder) for folder in folders if folder.isdecimal())


def _record(location: Location, name: str) -> bytes:
    if location.is_bucket:
        return bytes(location.fs.cat_file(f"{location.path}/{name}"))
    return parts.record_file(Path(location.path), name).read_bytes()


def _manifest_of(name: str) -> str:
    return "/".join([*name.split("/")[:2], MANIFEST])


def _is_manifest(name: str) -> bool:
    return name.startswith("checkpoints/") and name == _manifest_of(name)
