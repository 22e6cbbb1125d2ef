"""All that is worked out from the ranks' metrics."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ranklaunch.control.goodput import Goodput
from ranklaunch.control.losses import NanWatch, ReplayAudit, training_losses
from ranklaunch.control.pace import Pace, Trend
from ranklaunch.control.retention import Scores
from ranklaunch.control.stragglers import Straggler, StragglerWatch
from ranklaunch.curves import Curve


class Progress:
    def __init__(self, goodput: Goodput, scores: Scores, loss: Trend, nans: NanWatch) -> None:
        """These four go on from an earlier driver's."""
        self.goodput, self.scores, self.loss, self.nans = goodput, scores, loss, nans
        self._replays = ReplayAudit()
        self.pace, self.stragglers = Pace(), StragglerWatch()
        self._latest: defaultdict[str, Curve] = defaultdict(lambda: Curve(length=1))

    def begin_attempt(self, hosts: Sequence[str], from_step: int) -> None:
        """`hosts` are by rank."""
        world_size = len(hosts)
        self.nans.begin_attempt(hosts, from_step)
        self._latest.clear()
        self.pace = Pace()
        self.stragglers.begin_attempt(world_size)
        self.loss.go_back_to(from_step)
        self.scores.restarting(from_step)
        self._replays.begin_attempt(world_size, from_step)

    def observe(self, rank: int, when: float, step: int, values: Mapping[str, float]) -> list[Straggler]:
        """Returns the ranks that are found slow for the first time, the worst first."""
        self.goodput.stepped(step, when)
        self.scores.observe(rank, step, values)
        self.pace.observe(rank, step, when, values)
        if "loss" in values:
            self.loss.add(step, values["loss"])
        for name, value in values.items():
            self._latest[name].add(step, rank, value)
        return self.stragglers.observe(rank, step, when, values)

    def judge_losses(self, rank: int, step: int, values: Mapping[str, float]) -> list[str]:
        """Warnings, if there is reason for any."""
        passed, losses = self.nans.observe(rank, step, values), training_losses(values)
        return list(filter(None, (passed, self._replays.observe(rank, step, losses) if losses else None)))

    def latest_means(self) -> dict[str, float]:
        return {name: curve.last_mean for name, curve in self._latest.items()}
