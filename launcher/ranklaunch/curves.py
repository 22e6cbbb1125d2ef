"""A metric's values by step and rank. Every mean over the ranks is taken here."""

from __future__ import annotations

import json
import math


class Reports:
    """Those of one step. A rank that reports again replaces its value, until they are summed up."""

    __slots__ = ("_count", "_sum", "by_rank", "since")

    def __init__(self, since: float) -> None:
        self.since = since
        self.by_rank: dict[int, float] = {}
        self._sum, self._count = 0.0, 0

    @property
    def mean(self) -> float:
        return (self._sum + sum(self.by_rank.values())) / (self._count + len(self.by_rank))

    def sum_up(self) -> None:
        """To save memory."""
        self._sum += sum(self.by_rank.values())
        self._count += len(self.by_rank)
        self.by_rank = {}


class Curve:
    def __init__(self, length: float = math.inf) -> None:
        """It keeps only the last `length` steps that it was given."""
        self.steps: dict[int, Reports] = {}  # in the order of their first reports
        self._length, self._forgotten = length, -math.inf

    def add(self, step: int, rank: int, value: float, when: float = 0.0) -> Reports:
        if (reports := self.steps.get(step)) is None:
            reports = Reports(when)
            if step > self._forgotten:  # a rank that lags must not bring it back
                self.steps[step] = reports
            if len(self.steps) > self._length:
                self._forgotten = step if step < (oldest := next(iter(self.steps))) else oldest
                del self.steps[self._forgotten]
        reports.by_rank[rank] = value
        return reports

    def go_back_to(self, step: float) -> None:
        """For a new attempt, which replaces all that came after that step."""
        self.steps = {earlier: reports for earlier, reports in self.steps.items() if earlier <= step}
        self._forgotten = min(self._forgotten, step)

    def means(self) -> dict[int, float]:
        return {step: self.steps[step].mean for step in sorted(self.steps)}

    @property
    def last_mean(self) -> float:
        return self.steps[max(self.steps)].mean


def json_number(value: float) -> float | str:
    """JSON has no NaN or infinity, so these become the words that `float` reads back."""
    return value if math.isfinite(value) else json.dumps(value)
