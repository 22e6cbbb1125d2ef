"""One run's folder: where everything lies, and reading it."""

from __future__ import annotations

import fcntl
import json
import os
import re
import socket
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ranklaunch.errors import InputError, LaunchError
from ranklaunch.store.checkpoints import CheckpointStore
from ranklaunch.store.durable import JsonLines, replace_file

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
    **dict.fromkeys(("traceback", "advice", "gave_up"), ""),
    **dict.fromkeys(("last_lines", "same_on", "others"), ()),
}
_STATUS_KEYS = (*FIRST_STATUS, "state", "exit_code", "cause", "heartbeat", "driver")
_RECORD_KEYS = ("id", "name", "created", "overrides")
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
        self.reserve_file = self.path / ".reserve"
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
        return self.path / "images" / f"step-{step}" / f"{plain}.attempt-{attempt}.rank-{rank}.png"

    def private_workdir(self, rank: int) -> Path:
        return self.path / "work" / f"rank-{rank}"

    def stacks_file(self, name: str) -> Path:
        return self.path / "stacks" / f"{name}.json"

    def is_run(self) -> bool:
        return os.path.isfile(self.record_file) and os.path.isfile(self.status_file)

    def record(self) -> dict[str, Any]:
        record = _having(("format",), self.record_file, _read_json(self.record_file))
        if record["format"] != FORMAT:
            raise InputError(
                f"{self.path} has run format {record['format']}, and this version reads format {FORMAT}. "
                "Upgrade ranklaunch to open it."
            )
        return _having(_RECORD_KEYS, self.record_file, record)

    def stored_status(self) -> dict[str, Any]:
        return _having(_STATUS_KEYS, self.status_file, _read_json(self.status_file))

    def last_start(self) -> dict[str, Any]:
        return _having(("target", "code"), self.start_file, _read_json(self.start_file))

    def status(self) -> dict[str, Any]:
        """The stored status, with what only a reader can know: a lost driver, and the whole checkpoints."""
        record = self.record()
        status = self.stored_status()
        if status["state"] in LIVE_STATES and not self._driver_lives(status):
            status = self.stored_status()  # it may have just finished
            if status["state"] in LIVE_STATES:
                status["state"] = "lost"
        checkpoints = [{"step": whole.step, "path": str(whole.path)} for whole in self.checkpoints.whole()]
        known = {name: record[name] for name in _RECORD_KEYS}
        return known | status | {"path": str(self.path), "checkpoints": checkpoints}

    def is_live(self) -> bool:
        return self.status()["state"] in LIVE_STATES

    def events(self) -> JsonLines:
        return JsonLines(self.events_file, _is_event)

    def metrics(self) -> Iterator[dict[str, Any]]:
        files = self.metrics_file(1).parent.glob("attempt-*.jsonl")
        for file in sorted(files, key=lambda file: (len(file.name), file.name)):
            yield from JsonLines(file, _is_point)

    def request(self, kind: str) -> str:
        """Leave a request for the driver, and return its name."""
        name = f"{kind}-{uuid.uuid4().hex[:8]}"
        try:
            replace_file(self.requests / name, "", sync=False)
        except OSError as error:
            raise LaunchError(
                f"cannot write into {self.requests}: {error.strerror}. Is the run yours?"
            ) from None
        return name

    def has_driver(self) -> bool:
        """Whether one on this machine still holds the folder, as it does while it completes the mirror."""
        status = self.stored_status()
        return status["driver"]["host"] == socket.gethostname() and self._driver_lives(status)

    def _driver_lives(self, status: dict[str, Any]) -> bool:
        beats = bool(time.time() - status["heartbeat"] < STALE_HEARTBEAT_SECONDS)
        if status["driver"]["host"] != socket.gethostname():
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


def is_inside(folder: Path, path: Path) -> bool:
    """The folder may be somebody else's: no name or link in it may lead a reader outside."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _is_event(event: dict[str, Any]) -> bool:
    kind = event.get("kind")
    return isinstance(kind, str) and all(key in event for key in ("time", *_EVENT_KEYS.get(kind, ())))


def _is_point(point: dict[str, Any]) -> bool:
    return point.keys() >= _POINT_KEY_SET and (
        isinstance(point["value"], (float, int)) or point["value"] in ("NaN", "Infinity", "-Infinity")
    )


def _read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}. Is the run yours?") from None
    except ValueError:
        return None


def _having(keys: Iterable[str], path: Path, data: object) -> dict[str, Any]:
    if not isinstance(data, dict) or any(key not in data for key in keys):
        raise LaunchError(f"cannot read {path}: it is damaged. Restore it from a copy of the run folder.")
    return data
