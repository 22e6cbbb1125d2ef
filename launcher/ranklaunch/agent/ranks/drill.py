"""A supervisor's part in `launch drill`: it notes its rank's steps and weights, and strikes it."""

import asyncio
import contextlib
import json
import os
import signal
import time
from pathlib import Path

from ranklaunch.wire.orders import ProcessOrder

STRIKE_VARIABLE = "LAUNCH_DRILL_STRIKE"  # a rank and a step, as in 1:20
LOOK_SECONDS = 0.005
_REST_SECONDS = 2.0  # for which the rank is held first, so that the job's last save is seen to be whole


def notes_file(attempt: int) -> str:
    """Among the rank's outputs. A line has the time, the last step, and maybe a `sample` or `is_killed`."""
    return f"drill-{attempt}.jsonl"


class Drill:
    def __init__(self, order: ProcessOrder) -> None:
        self._file = Path(order.env.get("LAUNCH_OUTPUT_DIR", ""), notes_file(order.attempt))
        rank, _, step = order.env.get(STRIKE_VARIABLE, "").partition(":")
        self._strike_at = int(step) if order.attempt == 1 and rank == str(order.rank) else None
        self._step: int | None = None

    def note(self, **facts: object) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._file, "a") as file:  # if the attempt is over
            print(json.dumps({"time": time.time(), "step": self._step, **facts}), file=file)

    def saw_step(self, step: int, pid: int | None) -> None:
        if step != self._step:
            self._step = step
            self.note()
        if pid and self._strike_at is not None and step >= self._strike_at:
            self._strike_at = None
            _send(pid, signal.SIGSTOP)
            asyncio.get_running_loop().call_later(_REST_SECONDS, self._kill, pid)

    def _kill(self, pid: int) -> None:
        self.note(is_killed=True)
        _send(pid, signal.SIGKILL)


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
