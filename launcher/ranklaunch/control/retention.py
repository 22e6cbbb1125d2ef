"""Which checkpoints stay, and which is the best."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ranklaunch.spec.model import Best, Checkpoints

_REMEMBERED_STEPS = 10_000


class Scores:
    """The value of the `best` metric for each checkpoint."""

    def __init__(self, best: Best | None, earlier: Mapping[int, float]) -> None:
        self._best = best
        self.by_step = dict(earlier)
        self._reports: dict[int, dict[int, float]] = {}  # by step and rank
        self._windows: dict[int, int] = {}  # for each checkpoint's step, that of the one before

    def observe(self, rank: int, step: int, values: Mapping[str, float]) -> None:
        if self._best and self._best.metric in values:
            self._reports.setdefault(step, {})[rank] = values[self._best.metric]
            if len(self._reports) > _REMEMBERED_STEPS:
                del self._reports[next(iter(self._reports))]

    def restarting(self, from_step: int) -> None:
        self._reports = {step: ranks for step, ranks in self._reports.items() if step <= from_step}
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
                values = self._reports[max(reported)].values()
                self.by_step[step] = sum(values) / len(values)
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
