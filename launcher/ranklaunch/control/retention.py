"""Which checkpoints stay, and which is the best."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence

from ranklaunch.curves import Curve, Reports
from ranklaunch.spec.model import Best, Checkpoints

_REMEMBERED_STEPS = 10_000
_VALUES_BY_RANK = 20_000  # beyond these, the older steps keep only their sums
_STORED_BYTES_A_SECOND = 6e6  # 2% of what a driver can take in


class Scores:
    """The value of the `best` metric for each checkpoint."""

    def __init__(self, best: Best | None, earlier: Mapping[int, float]) -> None:
        self._best = best
        self.by_step = dict(earlier)
        self._curve = Curve(_REMEMBERED_STEPS)
        self._unsummed: deque[Reports] = deque()
        self._ranks = 1
        self._windows: dict[int, int] = {}  # for each checkpoint's step, that of the one before

    def observe(self, rank: int, step: int, values: Mapping[str, float]) -> None:
        if not self._best or self._best.metric not in values:
            return
        reports = self._curve.add(step, rank, values[self._best.metric])
        if len(reports.by_rank) == 1:
            self._unsummed.append(reports)
        self._ranks = max(self._ranks, rank + 1)
        while len(self._unsummed) > max(2, _VALUES_BY_RANK // self._ranks):
            self._unsummed.popleft().sum_up()

    def restarting(self, from_step: int) -> None:
        self._curve.go_back_to(from_step)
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
            if reported := [seen for seen in self._curve.steps if after < seen <= step]:
                self.by_step[step] = self._curve.steps[max(reported)].mean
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


def seconds_between_stores(size: int) -> float:
    """For `every: auto`: how often the run folder gets a checkpoint of so many bytes."""
    return min(1800, max(30, size / _STORED_BYTES_A_SECOND))


def to_prune(policy: Checkpoints, steps: Sequence[int], scores: Mapping[int, float]) -> list[int]:
    best = best_step(policy.best, scores)
    return [step for step in sorted(steps)[: -policy.keep] if step != best]
