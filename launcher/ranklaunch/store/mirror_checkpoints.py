"""The checkpoints in a mirror: which to send first, which to remove, and where a reader finds them."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from ranklaunch.store import copies, parts
from ranklaunch.store.checkpoints import MANIFEST
from ranklaunch.store.copies import Listing, checkpoint_of, step_of
from ranklaunch.store.durable import link_or_copy
from ranklaunch.store.mirror_claim import Claim
from ranklaunch.store.objects import Location

# A checkpoint that is saved again waits under this prefix until it is whole, and the old one stays so long.
_REPLACEMENT = "checkpoints/.replacement-"


class MirroredCheckpoints:
    def __init__(self, folder: Path, claim: Claim) -> None:
        self._folder, self._claim = folder, claim
        names = [name for name in claim.location.files() if name.startswith("checkpoints/")]
        # By folder. None for one that is not whole, so that an interrupted upload is cleared away too.
        self._versions: dict[str, str | None] = {
            checkpoint: stored_version(claim.location, checkpoint)
            for checkpoint in set(map(checkpoint_of, names))
        }

    def steps(self) -> set[int]:
        """Of the whole ones. Any thread may ask."""
        return {step_of(_final_name(name)) for name, version in self._versions.copy().items() if version}

    def push(self, best_step: Callable[[], int | None], prune: Callable[[], None], everything: bool) -> None:
        """Older steps wait while newer ones keep coming, unless `everything` is wanted."""
        local = self._local()
        newest = next(iter(local), "")
        if self._send(newest, local):
            prune()
        if (best := f"checkpoints/{best_step()}") in (local := self._local()) and self._send(best, local):
            prune()
        for checkpoint in sorted(local, key=lambda name: step_of(name) >= 0):
            is_old = step_of(checkpoint) >= 0 and not self._has(checkpoint, local[checkpoint])
            if is_old and not everything and next(iter(self._local()), "") != newest:
                break
            self._send(checkpoint, local)

    def superseded(self, best_step: int | None) -> list[str]:
        """Those that the run has pruned, and that lie behind a whole one here.

        So a run folder that only seems to have lost its checkpoints, as when a disk is not mounted, cannot
        empty the mirror: not even if the job starts over and saves early steps.
        """
        local = self._local()
        whole = [step_of(name) for name, version in self._versions.items() if version]
        ceiling = max(map(step_of, local), default=-1)
        newest = max((step for step in whole if step <= ceiling), default=-1)

        def is_superseded(name: str) -> bool:
            final = _final_name(name)
            if not self._versions[name] or (final != name and self._versions.get(final)):
                return True
            if final not in local and any(self._folder.glob(f"checkpoints/nan-{step_of(final)}-*")):
                return True
            return final not in local and 0 <= step_of(final) < newest and step_of(final) != best_step

        return list(filter(is_superseded, self._versions))

    def remove(self, checkpoint: str) -> None:
        if checkpoint in self._versions:
            self._versions[checkpoint] = None
            self._claim.remove(f"{checkpoint}/{MANIFEST}")
            self._claim.remove(checkpoint)
            del self._versions[checkpoint]

    def _make_room(self, checkpoint: str) -> None:
        with contextlib.suppress(PermissionError):  # a bucket that refuses can still be written over
            self.remove(checkpoint)

    def _local(self) -> dict[str, Listing]:
        return copies.whole_checkpoints(copies.listing(self._folder, ["checkpoints"]))

    def _has(self, checkpoint: str, files: Listing) -> bool:
        return self._versions.get(checkpoint) == files[f"{checkpoint}/{MANIFEST}"][1]

    def _send(self, checkpoint: str, local: dict[str, Listing]) -> bool:
        """False if the run has pruned or replaced it meanwhile."""
        if checkpoint not in local:
            return False
        if self._has(checkpoint, local[checkpoint]):
            return True
        version = local[checkpoint][f"{checkpoint}/{MANIFEST}"][1]
        names = [name.removeprefix(f"{checkpoint}/") for name in parts.in_order(local[checkpoint])]
        held = self._folder / ".mirroring"
        try:
            if not _hold(self._folder / checkpoint, version, names, held):
                return False
            is_replacement = bool(self._versions.get(checkpoint))
            target = _REPLACEMENT + os.path.basename(checkpoint) if is_replacement else checkpoint
            self._make_room(target)
            self._versions[target] = None
            for name in names:
                self._claim.upload(held / name, f"{target}/{name}")
            self._versions[target] = version
        finally:
            shutil.rmtree(held, ignore_errors=True)
        if is_replacement:
            self._claim.renew()
            self._make_room(checkpoint)
            self._versions[checkpoint] = None
            self._claim.move(target, checkpoint, names)
            self._versions[checkpoint] = version
            self._make_room(target)
        return True


def places(names: Collection[str]) -> dict[str, str]:
    """For each whole checkpoint among a mirror's files, the folder that holds it."""
    whole = {checkpoint_of(name) for name in names if name == f"{checkpoint_of(name)}/{MANIFEST}"}
    # Sorted, so that a replacement counts only where the checkpoint itself is missing.
    ordered = sorted(whole, key=lambda folder: not folder.startswith(_REPLACEMENT))
    return {_final_name(folder): folder for folder in ordered if folder.startswith("checkpoints/")}


def stored_version(location: Location, folder: str) -> str | None:
    try:
        return copies.checkpoint_version(location.fs.cat_file(f"{location.path}/{folder}/{MANIFEST}"))
    except (FileNotFoundError, NotADirectoryError):
        return None


def _final_name(folder: str) -> str:
    return folder.replace(_REPLACEMENT, "checkpoints/", 1)


def _hold(checkpoint: Path, version: str, names: list[str], held: Path) -> bool:
    """Links keep the files while a slow upload outlasts their pruning."""
    shutil.rmtree(held, ignore_errors=True)
    try:
        for name in names:
            (held / name).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(os.path.realpath(checkpoint / name), str(held / name))
    except FileNotFoundError:
        return False
    return copies.is_version(checkpoint, version)
