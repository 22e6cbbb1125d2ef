"""Naming a rank that is steadily slower than its peers.

In lock step every rank has the same step time, so each is judged by its own work: waiting for data and
computing. Ranks are compared step by step, which cancels whatever slows them all.
"""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median, median_low

from ranklaunch.control.pace import COMPUTE, DATA, STEP, timings
from ranklaunch.text import duration

WARM_UP_STEPS = 5  # compiling, and filling caches
WINDOW_STEPS, WINDOW_SECONDS = 10, 0.5  # a window has at least both
WINDOWS_IN_A_ROW = 3  # to be named, and to be cleared again
LEAST_SLOWDOWN = 0.15  # of the peers' time for the same work
LEAST_SHARE = 0.05  # of a step
LEAST_SECONDS = 0.004  # a step; on a busy machine, equal ranks differ by 2 ms for seconds on end
_OPEN_STEPS = 200
_REASONS = {"data": DATA, "compute": COMPUTE}


@dataclass(frozen=True)
class Straggler:
    """Times are seconds a step, in the latest window in which it was slow."""

    rank: int
    reason: str
    seconds: float  # for the work that `reason` names
    peers_seconds: float
    excess_seconds: float  # for all its own work
    share: float  # of a step
    lost_seconds: float  # over all steps so far
    ongoing: bool = True

    @property
    def text(self) -> str:
        work = "waiting for data" if self.reason == "data" else "computing"
        return (
            f"rank {self.rank} {'is' if self.ongoing else 'was'} slow: {duration(self.seconds)} a step "
            f"{work}, its peers {duration(self.peers_seconds)}; that costs {self.share:.0%} of each step, "
            f"{duration(self.lost_seconds)} so far"
        )


class _Step:
    """In arrays by rank, since hundreds of steps of thousands of ranks may be open."""

    def __init__(self, number: int, time: float, world_size: int) -> None:
        self.number, self.time = number, time
        self.costs = {name: array("d", [0.0]) * world_size for name in (DATA, COMPUTE, STEP)}
        self.has_reported = bytearray(world_size)
        self.missing = world_size

    def add(self, rank: int, costs: Mapping[str, float]) -> None:
        self.missing -= not self.has_reported[rank]
        self.has_reported[rank] = True
        for name, by_rank in self.costs.items():
            by_rank[rank] = costs.get(name, by_rank[rank])

    def own_work(self) -> Sequence[float]:
        return [data + compute for data, compute in zip(self.costs[DATA], self.costs[COMPUTE], strict=True)]

    def usual(self, name: str) -> float:
        return median_low(self.costs[name])


class StragglerWatch:
    def __init__(self) -> None:
        self.named: dict[int, Straggler] = {}
        self.begin_attempt(0)

    def begin_attempt(self, world_size: int) -> None:
        self.named = {rank: replace(found, ongoing=False) for rank, found in self.named.items()}
        self._world_size = world_size
        self._open: dict[int, _Step] = {}  # in order
        self._highest = -1
        self._warm_up = WARM_UP_STEPS
        self._window: list[_Step] = []
        self._unconfirmed: dict[int, list[Straggler]] = {}
        self._even_windows: dict[int, int] = {}

    def observe(self, rank: int, step: int, when: float, values: Mapping[str, float]) -> list[Straggler]:
        """Returns the ranks that are named for the first time, the worst first."""
        if self._world_size < 2 or not (costs := timings(values)):
            return []
        if len(self._open) == _OPEN_STEPS:
            newest = next(reversed(self._open.values()))
            if step > newest.number and not newest.has_reported[rank]:
                self._open.clear()  # this rank began to report only after them
        if step > self._highest:
            self._highest = step
            if len(self._open) < _OPEN_STEPS:  # some rank may never report
                self._open[step] = _Step(step, when, self._world_size)
        if step not in self._open:
            return []
        self._open[step].add(rank, costs)
        new: list[Straggler] = []
        # Once all are at this step, nothing more can come for the earlier ones.
        while not self._open[step].missing and (first := next(iter(self._open))) < step:
            new += self._take(self._open.pop(first))
        return sorted(new, key=lambda found: -found.excess_seconds)

    def _take(self, step: _Step) -> list[Straggler]:
        if step.missing:
            return []
        if self._warm_up:
            self._warm_up -= 1
            return []
        window = self._window
        window.append(step)
        if len(window) < WINDOW_STEPS or step.time - window[0].time < WINDOW_SECONDS:
            return []
        self._window = []
        return self._weigh(_slow_ranks(window))

    def _weigh(self, slow: dict[int, Straggler]) -> list[Straggler]:
        for rank in self.named.keys() - slow.keys():
            self._even_windows[rank] = self._even_windows.get(rank, 0) + 1
            if self._even_windows[rank] >= WINDOWS_IN_A_ROW:
                self.named[rank] = replace(self.named[rank], ongoing=False)
        streaks = {rank: [*self._unconfirmed.get(rank, ()), found] for rank, found in slow.items()}
        self._unconfirmed, new = {}, []
        for rank, streak in streaks.items():
            before = self.named.get(rank)
            if len(streak) < WINDOWS_IN_A_ROW and not (before and before.ongoing):
                self._unconfirmed[rank] = streak
                continue
            lost = sum(found.lost_seconds for found in streak) + (before.lost_seconds if before else 0.0)
            self.named[rank], self._even_windows[rank] = replace(streak[-1], lost_seconds=lost), 0
            if before is None:
                new.append(self.named[rank])
        return new


def _slow_ranks(window: list[_Step]) -> dict[int, Straggler]:
    first, last = window[0], window[-1]
    work = [step.own_work() for step in window]
    usual_work = [median_low(by_rank) for by_rank in work]
    usual = {reason: median(step.usual(name) for step in window) for reason, name in _REASONS.items()}
    step_seconds = median(step.usual(STEP) for step in window) or (
        (last.time - first.time) / (last.number - first.number)
    )
    steps = (last.number - first.number) * len(window) / (len(window) - 1)  # not every one need be reported
    least = max(LEAST_SECONDS, LEAST_SHARE * step_seconds)
    slow = {}
    for rank, by_step in enumerate(zip(*work, strict=True)):
        excesses = sorted(own - peers for own, peers in zip(by_step, usual_work, strict=True))
        if excesses[len(excesses) // 4] < least:  # so it is slow in three steps of four
            continue
        own = {reason: median(step.costs[name][rank] for step in window) for reason, name in _REASONS.items()}
        reason, excess = max(own, key=lambda reason: own[reason] - usual[reason]), median(excesses)
        if own[reason] > (1 + LEAST_SLOWDOWN) * usual[reason]:
            share = excess / max(step_seconds, sum(own.values()), excess)
            slow[rank] = Straggler(rank, reason, own[reason], usual[reason], excess, share, excess * steps)
    return slow
