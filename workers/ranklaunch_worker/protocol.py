"""The channel between a rank and its supervisor: a private folder on the node.

It is made of plain files, so the supervisor can use it while the rank sits in a collective
and runs no Python.
"""

from __future__ import annotations

import fcntl
import json
import os
import signal
import struct
import time
from pathlib import Path
from typing import Any

VERSION = 1
SCHEDULER = -1  # its place among the ranks
TRAINER = "ranklaunch_worker.train"  # the module that runs a recipe
ALL_REDUCE_TIMED = "seconds for an all-reduce: "  # as `checkup` prints it

CHANNEL_VARIABLE = "LAUNCH_CHANNEL"
KEEPS_CHECKPOINTS_VARIABLE = "LAUNCH_KEEPS_CHECKPOINTS"
CHECK_REPLICAS_VARIABLE = "LAUNCH_CHECK_REPLICAS"
SAVE_EVERY_VARIABLE = "LAUNCH_SAVE_EVERY"  # `checkpoints.every`
NEVER = "never"  # its value where `checkpoints.watch` collects the script's own
DRILL_VARIABLE = "LAUNCH_DRILL"  # the folder in which a drill's job may write
DRILL_EVERY_VARIABLE = "LAUNCH_DRILL_EVERY"  # in place of `auto`, for `job.steps`
DRILL_REFUSAL = "a drill writes only into its own copy of the working folder"
ROOM_VARIABLE = "LAUNCH_ROOM"  # blanks in a standby's environment, for a rank's own variables

# A real-time signal, because scripts and frameworks take SIGUSR1 and SIGUSR2 for themselves.
STACKS_SIGNAL = getattr(signal, "SIGRTMIN", signal.SIGUSR2) + 7
# Ends a sleep in MindSpore's `init()`. Without a handler it is ignored, so a late one does no harm.
WAKE_SIGNAL = signal.SIGURG

POLL_SECONDS = 0.01
_HOLD = "hold"
_SAVE_ORDER = struct.Struct("<q?")


def saves_folder(scratch: Path, rank: int) -> Path:
    """Where a rank's frequent saves stay, from one attempt to the next. Each is named by its step."""
    return scratch / "saves" / str(rank)


class Channel:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.messages = self.folder / "messages.jsonl"
        self.staging = self.folder / "staging"
        self._calls = self.folder / "calls"
        self._stop = self.folder / "stop"
        self._save_orders = self.folder / "save-orders"
        self._orders_read = self._open_calls = 0

    def create(self) -> None:
        self.staging.mkdir(parents=True)
        self.messages.touch()
        self._save_orders.touch()
        self._calls.write_bytes(bytes(8))

    def stacks(self, pid: int) -> Path:
        return self.folder / f"stacks-{pid}"

    def is_held_by(self, pid: int) -> bool:
        """Whether a program that has told of its beginning still runs. It keeps a lock on its stacks."""
        try:
            with open(self.stacks(pid), "rb") as file:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False

    def release(self, pid: int) -> Path:
        """Appears when the process may pass the exit barrier."""
        return self.folder / f"release-{pid}"

    def send(self, kind: str, **fields: Any) -> None:
        message = {"v": VERSION, "kind": kind, "time": time.time(), "pid": os.getpid(), **fields}
        # One append is one write, so the messages of several processes never mix.
        with open(self.messages, "ab", buffering=0) as file:
            file.write(json.dumps(message).encode() + b"\n")

    def give_debug_line(self, line: str) -> None:
        (draft := self.folder / "debug-draft").write_text(line, "utf-8")
        draft.replace(self.folder / "debug-line")

    def take_debug_line(self) -> str | None:
        if not (file := self.folder / "debug-line").exists():
            return None
        line = file.read_text("utf-8")
        file.unlink()
        return line

    def order_save(self, step: int, in_run_folder: bool) -> None:
        with open(self._save_orders, "ab", buffering=0) as file:
            file.write(_SAVE_ORDER.pack(step, in_run_folder))

    def new_save_orders(self) -> dict[int, bool]:
        if os.stat(self._save_orders).st_size == self._orders_read:
            return {}
        with open(self._save_orders, "rb", buffering=0) as file:
            data = os.pread(file.fileno(), 100 * _SAVE_ORDER.size, self._orders_read)
        data = data[: len(data) - len(data) % _SAVE_ORDER.size]
        self._orders_read += len(data)
        return dict(_SAVE_ORDER.iter_unpack(data))

    # Agreeing on a step to stop at. The rank publishes its call and then looks for a hold; the
    # supervisor sets the hold and then reads the call. So no rank gets past the highest call that
    # was read, and the one after it is a call that every rank still has before it.

    def stops_at(self, call: int) -> bool:
        # At every step, and each system call lets the data's threads take the interpreter. So they are few.
        self._open_calls = self._open_calls or os.open(self._calls, os.O_WRONLY)
        os.pwrite(self._open_calls, call.to_bytes(8, "little"), 0)
        if not os.access(self._stop, os.F_OK):
            return False
        while (order := self._stop.read_text()) == _HOLD:
            time.sleep(POLL_SECONDS)
        return call >= int(order)

    def hold(self) -> int:
        """Keep the rank from passing another call, and return how many it has made."""
        self._order(_HOLD)
        return int.from_bytes(self._calls.read_bytes(), "little")

    def stop_at(self, call: int) -> None:
        self._order(str(call))

    def _order(self, text: str) -> None:
        draft = self._stop.with_suffix(".draft")
        draft.write_text(text)
        draft.replace(self._stop)
