"""A copy of the run folder in an object store, kept up while the run goes on, and reading it back."""

from __future__ import annotations

import json
import math
import threading
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ranklaunch.store import copies, parts
from ranklaunch.store.mirror_checkpoints import MirroredCheckpoints, places, stored_version
from ranklaunch.store.mirror_claim import Claim
from ranklaunch.store.objects import Location, StoreUnavailable
from ranklaunch.store.paths import inside
from ranklaunch.store.run import LIVE_STATES, RunFolder, parsed_record

# An object cannot be appended to, so a growing file is sent again, and the larger the more rarely.
_RESEND_BYTES_A_SECOND = 1 << 20
_PRUNE_AGAIN_SECONDS = 600
_PLAIN_PARTS = [part for part in parts.EVERYTHING if part != "checkpoints"]
_NOT_YET_ENDED = {"state": "running", "exit_code": None, "cause": None, "ended": None}


def mirror_url(storage: str, run_id: str) -> str:
    return f"{storage.rstrip('/')}/{inside(run_id)}"


class Mirror:
    """`push` sends the files and may take long, so another thread calls `beat` to show that the run lives."""

    def __init__(self, run: RunFolder, location: Location) -> None:
        self._run, self.location = run, location
        self._claim = Claim(location)
        self._known_since = 0  # the `times_made` of the claim under which the next two were gathered
        self._checkpoints: MirroredCheckpoints | None = None
        self._sent: dict[str, tuple[str, float]] = {}  # by name: its stamp, and when
        self._sending_records = threading.RLock()
        self._sent_records: dict[str, tuple[int, bytes]] = {}  # by name: under which claim, and what
        self._has_ended = False
        self._refused_at: dict[str, float] = {}  # by checkpoint: when it could not be deleted
        self.prune_problem = ""
        # The run forgets these as it prunes, while a slow store may still hold their checkpoints.
        self._scores: dict[str, float] = {}
        self._best_steps: list[int] = []

    def beat(self) -> None:
        """Send the records of a live run. One that has ended still shows as live until all is sent."""
        with self._sending_records, self.location.explained("write to"):
            if self._has_ended:
                return
            self._claim.renew()
            status = self._status()
            if status["state"] not in LIVE_STATES:
                status |= _NOT_YET_ENDED
            steps = self._stored_steps()
            scores = {step: score for step, score in self._scores.items() if int(step) in steps}
            status |= {"heartbeat": time.time(), "scores": scores | status["scores"]}
            if (best := self._best_stored_step()) is not None:
                status["best_step"] = best
            self._send_records(parts.records(self._run.path) | {"status.json": json.dumps(status).encode()})

    def push(self, everything: bool) -> None:
        """Without `everything`, older checkpoints and large files that were sent a short while ago wait."""
        with self.location.explained("write to"):
            has_ended = self._status()["state"] not in LIVE_STATES  # first, since then no file is missed
            self._claim.renew()
            if (times_made := self._claim.times_made) != self._known_since or self._checkpoints is None:
                self._checkpoints = MirroredCheckpoints(self._run.path, self._claim)
                self._sent, self._known_since = {}, times_made
            if everything:
                self._refused_at.clear()
            self._checkpoints.push(lambda: self._status()["best_step"], self._prune, everything)
            sizes = parts.sizes(self._run.path, _PLAIN_PARTS)
            for name in parts.in_order(sizes):
                self._push_file(name, 0 if everything else sizes[name] / _RESEND_BYTES_A_SECOND)
            if everything and has_ended:
                self._send_outcome()
            elif everything:
                self.beat()

    def _push_file(self, name: str, pause: float) -> None:
        path = self._run.path / name
        sent, when = self._sent.get(name, (None, -float("inf")))
        if (stamp := copies.stamp(path)) != sent and time.monotonic() - when >= pause:
            try:
                self._claim.upload(path, name)
            except FileNotFoundError:
                if path.exists():
                    raise
                return  # an output that is being replaced
            self._sent[name] = stamp, time.monotonic()

    def _prune(self) -> None:
        assert self._checkpoints
        self._status()
        if superseded := self._checkpoints.superseded(self._best_stored_step()):
            self.beat()  # the mirror must still be ours, and must not name one of these as its best
            for checkpoint in superseded:
                self._remove(checkpoint)

    def _remove(self, checkpoint: str) -> None:
        """A store that refuses must still get all that is new. It is tried again later."""
        assert self._checkpoints
        if time.monotonic() - self._refused_at.get(checkpoint, -math.inf) < _PRUNE_AGAIN_SECONDS:
            return
        try:
            with self.location.explained("delete old checkpoints in"):
                self._checkpoints.remove(checkpoint)
            self._refused_at.pop(checkpoint, None)
        except StoreUnavailable as error:
            self._refused_at[checkpoint], self.prune_problem = time.monotonic(), str(error)

    def _send_outcome(self) -> None:
        with self._sending_records:
            self._claim.renew()
            if self._claim.times_made != self._known_since:
                raise StoreUnavailable(f"{self.location.url} was emptied while it was being written.")
            self._send_records(parts.records(self._run.path))
            self._has_ended = True

    def _send_records(self, records: Mapping[str, bytes]) -> None:
        for name, data in records.items():
            if self._sent_records.get(name) != (sent := (self._claim.times_made, data)):
                self._claim.write(name, data)
                self._sent_records[name] = sent

    def _status(self) -> dict[str, Any]:
        """The run's own, whose scores are noted on the way."""
        with self._sending_records:
            status = self._run.stored_status()
            self._scores |= status["scores"]
            if status["best_step"] not in (None, *self._best_steps[-1:]):
                self._best_steps.append(status["best_step"])
            return status

    def _stored_steps(self) -> set[int]:
        return self._checkpoints.steps() if self._checkpoints else set()

    def _best_stored_step(self) -> int | None:
        steps = self._stored_steps()
        return next((step for step in reversed(self._best_steps) if step in steps), None)


def download(location: Location, folder: Path, wanted: Collection[str]) -> list[int]:
    """Bring the records and the wanted parts up to date. Returns the steps of the store's checkpoints."""
    stored_as: dict[str, str] = {}
    steps: list[int] = []

    def list_store() -> copies.Listing:
        files = {name: info for name, info in location.files().items() if not info.get("islink")}
        checkpoints = places(files)
        steps[:] = sorted(step for step in map(copies.step_of, checkpoints) if step >= 0)
        found = {}
        for name, info in files.items():
            if parts.belongs(name, wanted) and not name.startswith("checkpoints/"):
                found[name] = info["size"], str([info.get(key) for key in ("ETag", "ino", "mtime")])
        for checkpoint, place in checkpoints.items() if "checkpoints" in wanted else ():
            version = stored_version(location, place) or "pruned"
            for name in files:
                final = name.replace(place, checkpoint, 1)
                if copies.checkpoint_of(name) == place and parts.belongs(final, wanted):
                    found[final], stored_as[final] = (files[name]["size"], version), name
        return found

    def fetch(name: str, target: Path) -> None:
        location.fs.get_file(f"{location.path}/{stored_as.get(name, name)}", str(target))

    with location.explained("read"):
        parsed_record(_record(location, "run.json"), location.url)  # first: another format has other files
        records = {name: _record(location, name) for name in parts.RECORDS}
        copies.refresh(folder, wanted, list_store, fetch)
        copies.write_records(folder, records)
    return steps


def _record(location: Location, name: str) -> bytes:
    if location.is_bucket:
        return bytes(location.fs.cat_file(f"{location.path}/{name}"))
    return parts.record_file(Path(location.path), name).read_bytes()
