"""A long run's metrics in a bounded size, so that the usual views need not read every point.

Each metric's steps are folded into stretches, whose number is kept small by joining neighbours. The
driver keeps the summary as the run goes, and a reader adds the points that have come since.
"""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ranklaunch.curves import Curve, Reports
from ranklaunch.store.durable import replace_file
from ranklaunch.store.run import RunFolder

SHORT_RUN_BYTES = 8 << 20  # of points; up to here there is no summary, and views read them all
_WAIT_SECONDS = 10  # for the other ranks' values of a step
_MOST_OPEN_STEPS = 2000
_STRETCHES, _MOST_STRETCHES_EACH = 20_000, 1000
_SAMPLED_VALUES = 100_000


class Stretch(NamedTuple):
    """Of steps in a row. Each pair is a step and the ranks' mean there."""

    steps: int
    first: tuple[int, float]
    last: tuple[int, float]
    lowest: tuple[int, float]
    highest: tuple[int, float]
    low: float  # of any rank
    high: float
    non_finite: tuple[int, float] | None  # the first

    @property
    def points(self) -> list[tuple[int, float]]:
        """Those that it still knows, in order."""
        known = (self.first, self.lowest, self.highest, self.non_finite or self.first, self.last)
        return sorted(dict(known).items())

    def joined(self, later: Stretch) -> Stretch:
        is_blank = self.low > self.high  # nothing finite so far
        return Stretch(
            self.steps + later.steps,
            self.first,
            later.last,
            later.lowest
            if is_blank or (later.low <= later.high and later.lowest[1] < self.lowest[1])
            else self.lowest,
            later.highest
            if is_blank or (later.low <= later.high and later.highest[1] > self.highest[1])
            else self.highest,
            min(self.low, later.low),
            max(self.high, later.high),
            self.non_finite or later.non_finite,
        )

    def up_to(self, step: float) -> Stretch:
        """As far as that can still be told."""
        known = sorted(point for point in (self.first, self.lowest, self.highest) if point[0] <= step)
        share = (step - self.first[0]) / (self.last[0] - self.first[0])
        low, high = (point if point[0] <= step else known[-1] for point in (self.lowest, self.highest))
        broken = self.non_finite if self.non_finite and self.non_finite[0] <= step else None
        steps = 1 + math.floor(share * (self.steps - 1) + 1e-9)
        return self._replace(steps=steps, last=known[-1], lowest=low, highest=high, non_finite=broken)


class _Metric:
    def __init__(self) -> None:
        self.stretches: list[Stretch] = []
        self.width = 1  # the steps that a stretch takes
        self.open: dict[int, Reports] = {}
        self.samples: list[tuple[int, dict[int, float]]] = []  # evenly spread steps, with each rank's value
        self.sample_every, self.folded = 1, 0
        self.newest: dict[int, int] = {}  # each rank's step

    def fold(self, step: int, most_stretches: int, most_values: int) -> None:
        reports = self.open.pop(step)
        point, values = (step, reports.mean), reports.by_rank.values()
        if self.stretches and step <= self.stretches[-1].last[0]:
            return
        if math.isfinite(point[1]):
            new = Stretch(1, point, point, point, point, min(values), max(values), None)
        else:
            new = Stretch(1, point, point, point, point, math.inf, -math.inf, point)
        if self.stretches and self.stretches[-1].steps < self.width:
            new = self.stretches.pop().joined(new)
        self.stretches.append(new)
        if len(all_ := self.stretches) > most_stretches:
            self.stretches = [*map(Stretch.joined, all_[::2], all_[1::2]), *all_[len(all_) // 2 * 2 :]]
            self.width *= 2
        self.folded += 1
        if self.folded % self.sample_every == 0:
            self.samples.append((step, reports.by_rank))
            if len(self.samples) > max(1, min(100, most_values // len(values))):
                self.samples, self.sample_every = self.samples[1::2], 2 * self.sample_every

    def go_back_to(self, step: int, keeps_it: bool) -> None:
        """Within a stretch, the step itself cannot be kept."""
        end = step + keeps_it
        self.stretches = [
            one if one.last[0] < end else one.up_to(step - 1)
            for one in self.stretches
            if one.last[0] < end or one.first[0] < step
        ]
        self.samples = [sample for sample in self.samples if sample[0] < end]


class Summary:
    def __init__(self) -> None:
        self.ends: dict[int, list[dict[str, Any]]] = {}  # by attempt: its first and last report
        self._metrics: dict[str, _Metric] = {}
        self._attempt = 0

    @classmethod
    def of(cls, run: RunFolder, however_long: bool = True) -> Summary | None:
        """Up to date. Without `however_long`, None if an old release left a long run without one."""
        summary, start = cls(), (0, 0)
        try:
            start = summary._load(json.loads(run.summary_file.read_bytes()))
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            summary = cls()
            if is_long(run) and not however_long:
                return None
        for point in run.metrics(*start):
            summary.add(
                point["attempt"],
                point["rank"],
                point["time"],
                point["step"],
                {point["name"]: float(point["value"])},
            )
        return summary

    def add(self, attempt: int, rank: int, when: float, step: int, values: Mapping[str, float]) -> None:
        if not values:
            return
        if attempt != self._attempt:
            self.close()
            self._attempt = attempt
            for metric in self._metrics.values():
                metric.go_back_to(step, keeps_it=True)
                metric.newest.clear()
        report = {"step": step, "time": when}
        self.ends.setdefault(attempt, [report, report])[1] = report
        is_first_step = step == self.ends[attempt][0]["step"]
        for name, value in values.items():
            metric = self._metrics.get(name) or self._metrics.setdefault(name, _Metric())
            before, metric.newest[rank] = metric.newest.get(rank, step), step
            if (reports := metric.open.get(step)) is None:
                if step < before or (is_first_step and not metric.open):
                    metric.go_back_to(step, keeps_it=False)
                elif metric.stretches and step <= metric.stretches[-1].last[0]:
                    continue  # too late
                reports = metric.open[step] = Reports(when)
                oldest = next(iter(metric.open))
                while when - metric.open[oldest].since > _WAIT_SECONDS or len(metric.open) > _MOST_OPEN_STEPS:
                    if oldest > step:  # the script has begun to count again
                        del metric.open[oldest]
                    else:
                        self._fold(metric, oldest)
                    oldest = next(iter(metric.open))
            reports.by_rank[rank] = value

    def close(self) -> None:
        """Waits for no more ranks."""
        for metric in self._metrics.values():
            for step in sorted(metric.open):
                self._fold(metric, step)

    def stretches(self) -> dict[str, list[Stretch]]:
        self.close()
        return {name: metric.stretches for name, metric in sorted(self._metrics.items()) if metric.stretches}

    def samples(self) -> dict[str, Curve]:
        curves = {name: Curve() for name in self.stretches()}
        for name, curve in curves.items():
            for step, by_rank in self._metrics[name].samples:
                for rank, value in by_rank.items():
                    curve.add(step, rank, value)
        return curves

    def write(self, run: RunFolder) -> None:
        """All points that it has been given must be in the run's files."""
        metrics = {
            name: vars(metric)
            | {"newest": None, "open": [(step, one.since, one.by_rank) for step, one in metric.open.items()]}
            for name, metric in self._metrics.items()
        }
        covers = self._attempt, run.metrics_file(self._attempt).stat().st_size
        replace_file(
            run.summary_file,
            json.dumps({"covers": covers, "ends": self.ends, "metrics": metrics}),
            sync=False,
        )

    def _load(self, stored: Mapping[str, Any]) -> tuple[int, int]:
        """Returns the attempt and the place in its file up to which it goes."""

        def by_rank(values: Mapping[str, float]) -> dict[int, float]:
            return {int(rank): float(value) for rank, value in values.items()}

        for name, fields in stored["metrics"].items():
            metric = self._metrics[name] = _Metric()
            metric.width, metric.sample_every, metric.folded = (
                int(fields[key]) for key in ("width", "sample_every", "folded")
            )
            metric.stretches = [Stretch(*_with_tuples(one)) for one in fields["stretches"]]
            metric.samples = [(step, by_rank(values)) for step, values in fields["samples"]]
            for step, since, values in fields["open"]:
                metric.open[step] = Reports(since)
                metric.open[step].by_rank = by_rank(values)
        self.ends = {int(attempt): ends for attempt, ends in stored["ends"].items()}
        self._attempt, offset = map(int, stored["covers"])
        return self._attempt, offset

    def _fold(self, metric: _Metric, step: int) -> None:
        count = len(self._metrics)
        metric.fold(step, min(_MOST_STRETCHES_EACH, max(16, _STRETCHES // count)), _SAMPLED_VALUES // count)


def is_long(run: RunFolder) -> bool:
    size = 0
    for file in run.summary_file.parent.glob("attempt-*.jsonl"):
        with contextlib.suppress(OSError):
            size += file.stat().st_size
    return size > SHORT_RUN_BYTES


def _with_tuples(fields: Iterable[Any]) -> list[Any]:
    return [tuple(field) if isinstance(field, list) else field for field in fields]
