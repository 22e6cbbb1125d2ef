"""At which steps to save, as `checkpoints.every` says.

All ranks must save the same step, but their clocks differ. So when a save is due by time, rank 0 proposes
a step that lies a little ahead, and the driver orders it from every rank. Nobody waits for that: an order
that comes too late costs one save.
"""

from __future__ import annotations

import math
import os
import time
from collections import deque
from typing import NamedTuple

from ranklaunch_worker import protocol, session

AUTO = "auto"
_SHARE_OF_TIME = 0.015  # the agreeing and the storing bring it to about 2%
_SHORTEST_SECONDS = 1.0
_RANKS_ORDERED_A_SECOND = 200
_LONGEST_LEAD = 60.0


class Place(NamedTuple):
    """Where a save goes in which every rank writes a part."""

    in_run_folder: bool
    on_node: bool


class Schedule:
    def __init__(self, every: str) -> None:
        """`every` is empty, auto, a number of steps, or seconds such as 600s."""
        self.steps = int(every) if every.isdecimal() else 0
        self.is_auto = every == AUTO
        self.cost = 0.0  # the seconds that the last save took from training
        self._seconds = float(every[:-1]) if every.endswith("s") else 0.0
        self._lead = min(10.0, max(_SHORTEST_SECONDS, self._seconds / 10))
        self._orders: dict[int, bool] = {}
        self._durations: deque[float] = deque(maxlen=9)
        self._last: tuple[int, float] | None = None  # the step before, and its time
        self._saved_at = time.monotonic()
        self._proposed: int | None = None

    @classmethod
    def of_the_job(cls, default: str = "") -> Schedule:
        return cls(os.environ.get(protocol.SAVE_EVERY_VARIABLE) or default)

    def timed_save(self, step: int) -> Place | None:
        """Call it between all steps. With data sinking `step` leaps, and a save moves to the leap's end."""
        if session.channel is None or not (self.is_auto or self._seconds):
            return None
        now = time.monotonic()
        last, self._last = self._last, (step, now)
        if last is None or step <= last[0]:
            return None
        self._orders.update(session.channel.new_save_orders())
        passed = {at: self._orders.pop(at) for at in list(self._orders) if at <= step}
        due = [in_run_folder for at, in_run_folder in passed.items() if at > last[0]]
        self._durations.append(now - last[1])
        if due:
            self._saved_at = now
        if self._proposed is not None and self._proposed <= step:
            self._proposed, self._lead = None, self._lead if due else min(2 * self._lead, _LONGEST_LEAD)
        if self._proposed is None and os.environ.get("RANK_ID", "0") == "0":
            self._propose(step, step - last[0], now)
        return Place(any(due), self.is_auto) if due else None

    def _propose(self, step: int, leap: int, now: float) -> None:
        if len(self._durations) < 2:
            return  # the first step compiles, and says nothing of the pace
        usual = max(sorted(self._durations)[(len(self._durations) - 1) // 2], 1e-6)
        wait = self._saved_at + self._interval() - now
        if wait <= self._lead + usual:
            self._proposed = step + leap * math.ceil(max(wait, self._lead) / usual)
            session.send("save_proposed", step=self._proposed)

    def _interval(self) -> float:
        ranks = int(os.environ.get("RANK_SIZE", "1"))
        return self._seconds or max(
            _SHORTEST_SECONDS, self.cost / _SHARE_OF_TIME, ranks / _RANKS_ORDERED_A_SECOND
        )
