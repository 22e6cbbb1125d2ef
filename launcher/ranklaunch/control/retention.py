"""Which checkpoints stay, and which is the best."""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence

from ranklaunch.spec.model import Best, Checkpoints

_REMEMBERED_STEPS = 10_000
_VALUES_BY_RANK = 20_000  # beyond these, the older steps keep only their sums


class _Reports:
    """Those of one step. A rank that reports again replaces its value, until they are summed up."""

    __slots__ = ("_count", "_sum", "by_rank")

    def __init__(self) -> None:
        self.by_rank: dict[int, float] = {}
        self._sum, self._count = 0.0, 0

    @property
    def mean(self) -> float:
        return (self._sum + sum(self.by_rank.values())) / (self._count + len(self.by_rank))

    def sum_up(self) -> None:
        self._sum += sum(self.by_rank.values())
        self._count += len(self.by_rank)
        self.by_rank = {}


class Scores:
    """The value of the `best` metric for each checkpoint."""

    def __init__(self, best: Best | None, earlier: Mapping[int, float]) -> None:
        self._best = best
        self.by_step = dict(earlier)
        self._reports: OrderedDict[int, _Reports] = OrderedDict()  # by step
        self._unsummed: deque[_Reports] = deque()
        self._ranks = 1
        self._windows: dict[int, int] = {}  # for each checkpoint's step, that of the one before

    def observe(self, rank: int, step: int, values: Mapping[str, float]) -> None:
        if not self._best or self._best.metric not in values:
            return
        reports = self._reports.setdefault(step, _Reports())
        if not reports.by_rank:
            self._unsummed.append(reports)
        reports.by_rank[rank] = values[self._best.metric]
        self._ranks = max(self._ranks, rank + 1)
        while len(self._unsummed) > max(2, _VALUES_BY_RANK // self._ranks):
            self._unsummed.popleft().sum_up()
        if len(self._reports) > _REMEMBERED_STEPS:
            self._reports.popitem(last=False)

    def restarting(self, from_step: int) -> None:
        self._reports = OrderedDict(item for item in self._reports.items() if item[0] <= from_step)
        # Later checkpoints were damaged. Those that take their steps must earn their own scores.
        self.by_step = {step: score for step, score in self.by_step.items() if step <= from_step}
        self._windows = {step: after for step, after in self._windows.items() if step <= from_step}
        self._windows[from_step] = self._windows.get(from_step, from_step - 1)

    def committed(self, step: int) -> None:
        self._windows.setdefault(step, max((other for other in self._windows if other < step), default=-1))

    def update(self, stored_steps: Sequence[int]) -> None:
        """Score each checkpoint by the ranks' mean of the last report since the checkpoint before it."""
        self._windows = {step: after for step, after in self._windows.items() if step in stored_steps}
        for step, after in self._windows.items():
            if reported := [seen for seen in self._reports if after < seen <= step]:
                self.by_step[step] = self._reports[max(reported)].mean
        self.by_step = {
            step: score
            for step, score in self.by_step.items()
            if step in stored_steps and math.isfinite(score)
        }


def best_step(policy: Best | None, scores: Mapping[int, float]) -> int | None:
    usable = [step for step in sorted(scores) if math.isfinite(scores[step])]
    if policy is None or not usable:
        return None
    return (max if policy.mode == "max" else min)(usable, key=scores.__getitem__)


def to_prune(policy: Checkpoints, steps: Sequence[int], scores: Mapping[int, float]) -> list[int]:
    best = best_step(policy.best, scores)
    return [step for step in sorted(steps)[: -policy.keep] if step != best]
