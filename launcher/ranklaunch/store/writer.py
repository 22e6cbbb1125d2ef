"""The driver's side of a run folder. Whoever holds the lock is the only writer."""

from __future__ import annotations

import contextlib
import datetime
import fcntl
import functools
import json
import math
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ranklaunch
from ranklaunch.curves import json_number
from ranklaunch.errors import InputError
from ranklaunch.store import logs
from ranklaunch.store.durable import append, replace_file
from ranklaunch.store.run import FIRST_STATUS, FORMAT, RunFolder
from ranklaunch.store.runs import runs_root
from ranklaunch.store.tensorboard import AttemptBoard

_RESERVE_BYTES = 256 << 10  # given up when the disk is full, so that the run can still say so
_quoted = functools.lru_cache(1 << 13)(json.dumps)


class RunWriter:
    def __init__(self, run: RunFolder, inherited_lock: int | None = None) -> None:
        self.run = run
        self._board: AttemptBoard | None = None
        with self._refusing_bad_folder(run):
            self.lock = _lock(run) if inherited_lock is None else inherited_lock

    @classmethod
    def create(
        cls,
        name: str,
        spec_text: str,
        overrides: list[str],
        folder: Path | None,
        run_id: str = "",
        spec_file: Path | None = None,
    ) -> RunWriter:
        run_id = run_id or new_run_id(name)
        run = RunFolder(folder or runs_root() / run_id)
        record = {
            "format": FORMAT,
            "id": run_id,
            "name": name,
            "created": time.time(),
            "overrides": overrides,
            "spec_file": spec_file and os.path.abspath(spec_file),
        }
        with cls._refusing_bad_folder(run):
            run.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if any(run.path.iterdir()):
                remedy = "Use `launch resume` to go on with it" if run.is_run() else "Choose a new folder"
                raise InputError(f"the run folder {run.path} is not empty. {remedy}.")
            writer = cls(run)
            writer._begin(spec_text, FIRST_STATUS)
            # Last, since this file makes the folder a run.
            replace_file(run.record_file, json.dumps(record | {"version": ranklaunch.__version__}, indent=2))
        return writer

    def resume(self, spec_text: str, overrides: list[str], start_over: bool = False) -> None:
        record = self.run.record()
        with self._refusing_bad_folder(self.run):
            self._begin(spec_text, self.run.stored_status())
            if start_over:  # a later driver, as in Slurm's next allocation, must know it too
                self.add_event("start_over")
            record["overrides"] += overrides
            replace_file(self.run.record_file, json.dumps(record, indent=2))

    def record_start(self, target: Mapping[str, Any], code: Mapping[str, str]) -> None:
        """Where the job runs, and hashes of its code, for a later `resume`."""
        with self._refusing_bad_folder(self.run):
            replace_file(
                self.run.start_file,
                json.dumps({"target": target, "code": code, "place": self.run.place}, indent=1),
            )

    def record_code(self, code: Mapping[str, str], changed: Sequence[str], attempt: int) -> None:
        """The files that `attempt` is the first to run in a new form."""
        self.add_event("code", attempt=attempt, changed={name: code.get(name) for name in changed})
        replace_file(self.run.start_file, json.dumps(self.run.last_start() | {"code": code}, indent=1))

    @staticmethod
    @contextlib.contextmanager
    def _refusing_bad_folder(run: RunFolder) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Free some space or mend its permissions; --run-dir or LAUNCH_RUNS_DIR chooses another."
            raise InputError(f"cannot write the run folder {run.path}: {error.strerror}. {remedy}") from None

    def mend(self) -> None:
        """What the death of the last driver may have left."""
        self.run.checkpoints.recover()
        self.run.reserve_file.write_bytes(os.urandom(_RESERVE_BYTES))
        if _is_torn(self.run.events_file):
            append(self.run.events_file, b"\n")

    def _begin(self, spec_text: str, status: Mapping[str, Any]) -> None:
        """Make the folder ready for a driver, the first or a later one."""
        run = self.run
        run.requests.mkdir(exist_ok=True)
        self.take_requests()
        self.mend()
        replace_file(run.spec_file, spec_text)
        status = {key: value for key, value in status.items() if key != "rebuilt"}
        self.write_status(
            {**status, "state": "pending", "exit_code": None, "cause": None, "ended": None}, sync=True
        )

    def write_status(self, status: Mapping[str, Any], sync: bool = False) -> None:
        stamp = {"heartbeat": time.time(), "driver": {"host": socket.gethostname(), "pid": os.getpid()}}
        replace_file(self.run.status_file, json.dumps({**status, **stamp}), sync)

    def add_event(self, kind: str, **fields: Any) -> None:
        event = {"time": time.time(), "kind": kind, **fields}
        append(self.run.events_file, json.dumps(event).encode() + b"\n")
        with self._board_is_optional():
            self._show_on_board(event)

    def add_diagnostic(self, source: str, text: str) -> None:
        """An entry's further lines are indented, so that each entry begins with its time."""
        when = datetime.datetime.now().astimezone().isoformat(" ", "milliseconds")
        entry = f"{when} {source}: {text.rstrip()}".replace("\n", "\n    ")
        append(self.run.diagnostic_log, f"{entry}\n".encode(errors="backslashreplace"))

    def _show_on_board(self, event: Mapping[str, Any]) -> None:
        if event["kind"] == "attempt":
            self._board = AttemptBoard(
                self.run.tensorboard, event["attempt"], event["ranks"], event["from_step"]
            )
        elif self._board and event["kind"] == "image":
            png = self.run.path / event["file"]
            self._board.add_image(event["rank"], event["time"], event["step"], event["name"], png)
        elif self._board and event["kind"] in ("restart", "finished"):
            self._board.flush()

    def add_metrics(
        self, attempt: int, by_rank: Mapping[int, Sequence[tuple[float, int, Mapping[str, float]]]]
    ) -> None:
        path = self.run.metrics_file(attempt)
        lines = "".join(
            _point_lines(attempt, rank, *point) for rank in by_rank for point in by_rank[rank]
        ).encode()
        try:
            append(path, lines)
        except FileNotFoundError:
            path.parent.mkdir(exist_ok=True)
            append(path, lines)
        if self._board:
            with self._board_is_optional():
                for rank, points in by_rank.items():
                    self._board.add_scalars(rank, points)

    @contextlib.contextmanager
    def _board_is_optional(self) -> Iterator[None]:
        """It only repeats what the folder holds. A full disk shows on the other files too."""
        try:
            yield
        except OSError as error:
            self._board = None
            self.add_event("warning", text=f"no more TensorBoard files for this attempt: {error}")

    def add_log(self, source: logs.Source, when: float, data: bytes) -> None:
        logs.append_chunk(self.run.logs, source, when, data)

    def write_stacks(self, name: str, stacks: list[dict[str, Any]]) -> None:
        path = self.run.stacks_file(name)
        path.parent.mkdir(exist_ok=True)
        replace_file(path, json.dumps(stacks, indent=1), sync=False)

    def take_requests(self) -> dict[str, str]:
        """The text of each, by its name."""
        taken = {}
        for name in sorted(name for name in os.listdir(self.run.requests) if not name.startswith(".")):
            file = self.run.requests / name
            taken[name] = "" if file.is_symlink() else file.read_text("utf-8", "replace")
            file.unlink()
        return taken

    def give_up_reserve(self) -> None:
        self.run.reserve_file.unlink(missing_ok=True)

    def leave_to_another_driver(self) -> None:
        """Without a heartbeat, so that one on another machine need not wait for it to go stale."""
        replace_file(self.run.status_file, json.dumps(self.run.stored_status() | {"heartbeat": 0}))
        self.close()

    def close(self) -> None:
        os.close(self.lock)


def new_run_id(name: str) -> str:
    """In ASCII, since it also names the job in URLs and on clusters."""
    slug = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII).strip("._-")[:60] or "job"
    return f"{slug}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def _is_torn(lines: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), open(lines, "rb") as file:
        return os.pread(file.fileno(), 1, max(0, file.seek(0, os.SEEK_END) - 1)) not in (b"", b"\n")
    return False


def _point_lines(attempt: int, rank: int, when: float, step: int, values: Mapping[str, float]) -> str:
    """Encoding what the lines share only once makes this several times quicker than a dict for each."""
    start = f'{{"attempt": {attempt}, "rank": {rank}, "step": {step}, "time": {when}, "name": '
    return "".join(
        [f'{start}{_quoted(name)}, "value": {_json_text(value)}}}\n' for name, value in values.items()]
    )


def _json_text(value: float) -> str:
    return str(value) if math.isfinite(value) else json.dumps(json_number(value))


def _lock(run: RunFolder) -> int:
    descriptor = os.open(run.lock_file, os.O_RDWR | os.O_CREAT, 0o600)
    for _ in range(20):  # a reader takes it for an instant, to see whether a driver lives
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.05)
        else:
            return descriptor
    os.close(descriptor)
    raise InputError(f"the run in {run.path} is still live. Wait for it, or end it with `launch stop`.")
