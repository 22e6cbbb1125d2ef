"""One run's folder: where everything lies, and reading it."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import os
import re
import socket
import time
import uuid
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ranklaunch.errors import InputError, LaunchError
from ranklaunch.store.checkpoints import CheckpointStore
from ranklaunch.store.durable import JsonLines, replace_file
from ranklaunch.store.paths import inside
from ranklaunch.store.rebuild import rebuilt_status

FORMAT = 1
LIVE_STATES = ("pending", "running")
STALE_HEARTBEAT_SECONDS = 60
FIRST_STATUS: dict[str, Any] = {
    "attempts": 0,
    "step": None,
    "total_steps": None,
    "device": None,
    "ranks": [],
    "scheduler": None,
    "replicas": "unchecked",
    "metrics": {},
    "goodput": {},
    "furthest_step": -1,
    "best_step": None,
    "scores": {},
    "epochs": [None, 0],
}
BLANK_CAUSE: dict[str, Any] = {
    **dict.fromkeys(("rank", "host", "device", "step")),
    **dict.fromkeys(("traceback", "device_error", "advice", "gave_up"), ""),
    **dict.fromkeys(("last_lines", "same_on", "others"), ()),
}
_Kinds = Mapping[str, type | tuple[type, ...]]
_STATUS_KEYS: _Kinds = {
    **dict.fromkeys((*FIRST_STATUS, "exit_code"), object),
    **{"state": str, "attempts": int, "ranks": list, "metrics": dict, "goodput": dict, "scores": dict},
    **{"cause": (dict, type(None)), "heartbeat": (int, float), "driver": dict},
}
_RECORD_KEYS: _Kinds = {"id": str, "name": str, "created": (int, float), "overrides": list}
POINT_KEYS = ("attempt", "rank", "step", "time", "name", "value")
_POINT_KEY_SET = frozenset(POINT_KEYS)
_EVENT_KEYS = {
    "note": ("text",),
    "warning": ("text",),
    "attempt": ("attempt", "ranks", "from_step"),
    "phase": ("attempt", "phase"),
    "checkpoint": ("step", "bytes"),
    "image": ("rank", "step", "name", "file"),
    "restart": ("attempt", "cause", "delay"),
    "finished": ("state",),
    "debug": ("attempt", "rank", "text", "waits"),
}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(path))
        self.record_file = self.path / "run.json"
        self.spec_file = self.path / "spec.yaml"
        self.status_file = self.path / "status.json"
        self.events_file = self.path / "events.jsonl"
        self.start_file = self.path / "start.json"
        self.table_file = self.path / "rank_table.json"
        self.submission_file = self.path / "submission.json"
        self.packed_workdir = self.path / "workdir.tar"
        self.workdir_copy = self.path / "workdir"
        self.lock_file = self.path / "driver.lock"
        self.driver_log = self.path / "driver.log"
        self.diagnostic_log = self.path / "diagnostic.log"
        self.reserve_file = self.path / ".reserve"
        self.summary_file = self.path / "metrics" / "summary.json"
        self.provenance = self.path / "provenance"
        self.logs = self.path / "logs"
        self.tensorboard = self.path / "tensorboard"
        self.requests = self.path / "requests"
        self.checkpoints = CheckpointStore(self.path / "checkpoints")

    @property
    def place(self) -> str:
        """Tells the folder from its copies."""
        return f"{socket.gethostname()}:{self.path}"

    def metrics_file(self, attempt: int) -> Path:
        return self.path / "metrics" / f"attempt-{attempt}.jsonl"

    def outputs(self, rank: int) -> Path:
        return self.path / "outputs" / f"rank-{rank}"

    def image_file(self, attempt: int, rank: int, step: int, name: str) -> Path:
        plain = re.sub(r"[^\w.-]", "_", name)[:60]
        if plain != name:  # so that a/b and a_b stay two files
            plain += f"-{zlib.crc32(name.encode(errors='replace')):08x}"
        return self.path / inside(f"images/step-{step}/{plain}.attempt-{attempt}.rank-{rank}.png")

    def private_workdir(self, rank: int) -> Path:
        return self.path / "work" / f"rank-{rank}"

    def stacks_file(self, name: str) -> Path:
        return self.path / inside(f"stacks/{name}.json")

    def is_run(self) -> bool:
        return os.path.isfile(self.record_file) and (
            os.path.isfile(self.status_file) or self._has_events() or self._is_newer()
        )

    def record(self) -> dict[str, Any]:
        with reading(self.record_file):
            return parsed_record(self.record_file.read_bytes(), str(self.path))

    def stored_status(self) -> dict[str, Any]:
        with reading(self.status_file), contextlib.suppress(FileNotFoundError, _Damaged):
            return _parsed(self.status_file.read_bytes(), _STATUS_KEYS, str(self.status_file))
        return self._rebuilt_status()

    def last_start(self) -> dict[str, Any]:
        return _read(self.start_file, {"target": dict, "code": dict})

    def status(self) -> dict[str, Any]:
        """The stored status, with what only a reader can know: a lost driver, and the whole checkpoints."""
        record = self.record()
        status = self.stored_status()
        if status["state"] in LIVE_STATES and not self._driver_lives(status):
            status = self.stored_status()  # it may have just finished
            if status["state"] in LIVE_STATES:
                status["state"] = "lost"
        checkpoints = [{"step": whole.step, "path": str(whole.folder)} for whole in self.checkpoints.whole()]
        known = {name: record[name] for name in _RECORD_KEYS}
        return (
            known
            | status
            | {"provenance": self.provenance_facts(), "path": str(self.path), "checkpoints": checkpoints}
        )

    def provenance_facts(self) -> dict[str, Any]:
        blank = dict.fromkeys(("git_commit", "git_dirty", "packages"))
        with contextlib.suppress(LaunchError):
            return blank | _read(self.provenance / "facts.json", {"packages": (dict, type(None))})
        return blank

    def is_live(self) -> bool:
        return self.status()["state"] in LIVE_STATES

    def events(self) -> JsonLines:
        return JsonLines(self.events_file, _is_event)

    def metrics(self, from_attempt: int = 0, offset: int = 0) -> Iterator[dict[str, Any]]:
        """`offset` is within the file of that attempt."""
        first = self.metrics_file(from_attempt)
        for file in sorted(
            first.parent.glob("attempt-*.jsonl"), key=lambda file: (len(file.name), file.name)
        ):
            if (len(file.name), file.name) >= (len(first.name), first.name):
                with reading(file):
                    yield from JsonLines(file, _is_point, offset if file == first else 0)

    def request(self, kind: str, text: str = "") -> str:
        """Leave a request for the driver, and return its name."""
        name = f"{kind}-{uuid.uuid4().hex[:8]}"
        try:
            replace_file(self.requests / name, text, sync=False)
        except OSError as error:
            raise LaunchError(
                f"cannot write into {self.requests}: {error.strerror}. Is the run yours?"
            ) from None
        return name

    def has_driver(self) -> bool:
        """Whether one on this machine still holds the folder, as it does while it completes the mirror."""
        status = self.stored_status()
        return status["driver"].get("host") == socket.gethostname() and self._driver_lives(status)

    def steps_once_stored(self) -> list[int]:
        """Those of the checkpoints that it has had since it last trained from the beginning."""
        steps: list[int] = []
        for event in self.events():
            if event["kind"] == "checkpoint":
                steps.append(event["step"])
            elif event["kind"] == "attempt":
                steps = [] if event["from_step"] is None else steps or [event["from_step"]]
            elif event["kind"] == "start_over":
                steps = []
        return steps

    def trained_since(self) -> float:
        """When it was made, or last told to start over."""
        starts = (event["time"] for event in self.events() if event["kind"] == "start_over")
        return float(max(starts, default=self.record()["created"]))

    def pauses(self) -> list[tuple[float, float]]:
        """The times from each end to the next attempt, in which the run wrote nothing."""
        marks = (event for event in self.events() if event["kind"] in ("finished", "phase"))
        return [
            (end["time"], then["time"])
            for end, then in itertools.pairwise(marks)
            if end["kind"] == "finished"
        ]

    def _has_events(self) -> bool:
        return os.path.isfile(self.events_file) and os.path.isfile(self.spec_file)

    def _rebuilt_status(self) -> dict[str, Any]:
        try:
            written = [file.stat().st_mtime for file in (self.events_file, self.status_file) if file.exists()]
            status = FIRST_STATUS | rebuilt_status(self.events(), self.metrics())
        except (OSError, TypeError):
            written = []
        if not written:
            raise _damaged(str(self.status_file))
        host = socket.gethostname()
        with contextlib.suppress(LaunchError):
            host = str(self.last_start().get("place", host)).partition(":")[0]
        if status["state"] == "failed" and not status["cause"]:
            status["cause"] = BLANK_CAUSE | {"kind": "unknown", "message": "its record was in status.json"}
        return status | {"heartbeat": max(written), "driver": {"host": host, "pid": 0}, "rebuilt": True}

    def _is_newer(self) -> bool:
        """Of a later format, only these two keys of run.json are known."""
        try:
            return bool(_read(self.record_file, {"format": int, "id": str})["format"] > FORMAT)
        except LaunchError:
            return False

    def _driver_lives(self, status: dict[str, Any]) -> bool:
        beats = bool(time.time() - status["heartbeat"] < STALE_HEARTBEAT_SECONDS)
        if status["driver"].get("host") != socket.gethostname():
            return beats  # a lock need not be visible from another machine
        try:
            with open(self.lock_file) as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        except OSError:
            return beats  # another user's lock, or a file system without locks
        return False


def parsed_record(data: bytes, folder: str) -> dict[str, Any]:
    """The contents of a run.json."""
    file = f"{folder}/run.json"
    if (found := _parsed(data, {"format": object}, file)["format"]) != FORMAT:
        raise InputError(
            f"{folder} has run format {found}, and this version reads format {FORMAT}. "
            "Upgrade ranklaunch to open it."
        )
    return _parsed(data, _RECORD_KEYS, file)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Explains a failure to read a run's files."""
    try:
        yield
    except OSError as error:
        raise LaunchError(
            f"cannot read {error.filename or path}: {error.strerror}. Is the run yours?"
        ) from None


def _is_event(event: dict[str, Any]) -> bool:
    kind = event.get("kind")
    return isinstance(kind, str) and all(key in event for key in ("time", *_EVENT_KEYS.get(kind, ())))


def _is_point(point: dict[str, Any]) -> bool:
    return point.keys() >= _POINT_KEY_SET and (
        isinstance(point["value"], (float, int)) or point["value"] in ("NaN", "Infinity", "-Infinity")
    )


def _read(path: Path, keys: _Kinds) -> dict[str, Any]:
    with reading(path):
        return _parsed(path.read_bytes(), keys, str(path))


def _parsed(data: bytes, keys: _Kinds, file: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        found = json.loads(data)
        if isinstance(found, dict) and all(
            key in found and isinstance(found[key], keys[key]) for key in keys
        ):
            return found
    raise _damaged(file)


class _Damaged(LaunchError):
    pass


def _damaged(file: str) -> _Damaged:
    return _Damaged(f"cannot read {file}: it is damaged. Restore it from a copy of the run folder.")
