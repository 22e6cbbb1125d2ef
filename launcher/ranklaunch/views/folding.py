"""Fewer lines for the console: framework noise is dropped, and equal lines of several ranks become one."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field

from ranklaunch.store.logs import SCHEDULER
from ranklaunch.text import rank_ranges

HOLD_SECONDS = 1.0  # how long a line waits for the other ranks to say the same
NOISE = re.compile(
    r"\[(DEBUG|INFO)\] [A-Z_]+\(\d+"
    r"|\[WARNING\] (DISTRIBUTED|DEVICE|RUNTIME_FRAMEWORK|HCCL_ADPT|GE_ADPT|HARDWARE_ABSTRACT)\(\d+"
    r"|\[WARNING\] [A-Z_]+\(\d+.*(deprecated|/(cluster|collective|distributed|run_check)/)"
    r"|.*numpy/core/getlimits\.py.*UserWarning|  (setattr\(self, word|return self\._float_to_str)"
)


@dataclass
class _Line:
    position: int
    text: str
    since: float
    ranks: list[int] = field(default_factory=list)


class Folder:
    def __init__(self) -> None:
        self.hidden = 0
        self._held: deque[_Line] = deque()
        self._by_text: dict[str, deque[_Line]] = {}
        self._last_position: dict[int, int] = {}
        self._positions = 0

    def add(self, rank: int, text: str, now: float) -> None:
        if rank == SCHEDULER or NOISE.match(text):
            self.hidden += 1
            return
        # Only a line after the rank's last one may be joined, or its lines would change their order.
        equal = self._by_text.setdefault(text, deque())
        index = bisect_right(equal, self._last_position.get(rank, 0), key=lambda line: line.position)
        if index < len(equal):
            line = equal[index]
        else:
            self._positions += 1
            line = _Line(self._positions, text, now)
            self._held.append(line)
            equal.append(line)
        line.ranks.append(rank)
        self._last_position[rank] = line.position

    def due(self, now: float, world_size: int) -> list[str]:
        lines = []
        while self._held and (
            len(self._held[0].ranks) >= world_size or now - self._held[0].since >= HOLD_SECONDS
        ):
            line = self._held.popleft()
            self._by_text[line.text].popleft()
            if not self._by_text[line.text]:
                del self._by_text[line.text]
            lines.append(f"[rank {rank_ranges(line.ranks)}] {line.text}")
        return lines
