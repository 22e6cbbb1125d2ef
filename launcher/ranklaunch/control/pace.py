"""How fast the gang and each of its ranks get on, and where the loss is heading."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

# Metrics that a rank may report for a step: three times in seconds, and its samples a second.
DATA, COMPUTE, STEP, SAMPLES = "reader_cost", "compute_cost", "batch_cost", "ips"
TREND_POINTS = 64
_INTERVAL = "interval"
_RECENT_STEPS = 9
_MARKS, _MARK_SECONDS = 120, 1.0


def timings(values: Mapping[str, float]) -> dict[str, float]:
    """Those that can be what their names say."""
    return {name: values[name] for name in (DATA, COMPUTE, STEP, SAMPLES) if 0 <= values.get(name, -1) < 1e12}


class Pace:
    """For one attempt."""

    def __init__(self) -> None:
        self._recent: defaultdict[tuple[int, str], deque[float]] = defaultdict(
            lambda: deque(maxlen=_RECENT_STEPS)
        )
        self._reached: dict[int, tuple[int, float]] = {}  # by rank: its step, and when
        # The gang's steps over the last minutes, with the validations and saves between them.
        self._marks: deque[tuple[int, float]] = deque(maxlen=_MARKS)
        self._newest = (-1, 0.0)

    def observe(self, rank: int, step: int, when: float, values: Mapping[str, float]) -> None:
        for name, value in timings(values).items():
            self._recent[rank, name].append(value)
        before, then = self._reached.setdefault(rank, (step, when))
        if step > before and when > then:
            self._recent[rank, _INTERVAL].append((when - then) / (step - before))
            self._reached[rank] = step, when
        if step > self._newest[0]:
            self._newest = step, when
            if not self._marks or when - self._marks[-1][1] >= _MARK_SECONDS:
                self._marks.append(self._newest)

    def of_rank(self, rank: int) -> tuple[float | None, float | None, float | None]:
        """Its seconds for a step, for data and for computing."""
        step = self._typical(rank, STEP) or self._typical(rank, _INTERVAL)
        return step, self._typical(rank, DATA), self._typical(rank, COMPUTE)

    def of_gang(self, total_steps: int | None, world_size: int) -> dict[str, float | None]:
        """Empty until the steps span a second."""
        if len(self._marks) < 2:
            return {}
        (first, began), (step, when) = self._marks[0], self._newest
        rate = (step - first) / max(when - began, _MARK_SECONDS)
        samples = [typical for rank in self._reached if (typical := self._typical(rank, SAMPLES))]
        return {
            "steps_per_second": rate,
            "samples_per_second": sum(samples) if len(samples) == world_size else None,
            "eta_seconds": (total_steps - step) / rate if total_steps and total_steps >= step else None,
            "stepped_at": when,
        }

    def _typical(self, rank: int, name: str) -> float | None:
        values = self._recent.get((rank, name))
        return round(median(values), 6) if values else None


class Trend:
    """A whole curve in a few points: the means over equal spans of steps, which widen as it grows."""

    def __init__(self, earlier: Iterable[Sequence[float]] = ()) -> None:
        self._width = 1
        self._spans: dict[int, tuple[float, int]] = {}  # by first step: the mean, and of how many
        for step, value in earlier:
            self.add(int(step), value)

    def add(self, step: int, value: float) -> None:
        if not abs(value) < 1e300:
            return
        self._merge(step, value, 1)
        while len(self._spans) > TREND_POINTS:
            narrow, self._spans, self._width = self._spans, {}, 2 * self._width
            for first, (mean, count) in narrow.items():
                self._merge(first, mean, count)

    def go_back_to(self, step: int) -> None:
        self._spans = {first: span for first, span in self._spans.items() if first <= step}
        self._width = self._width if self._spans else 1

    def points(self) -> list[tuple[int, float]]:
        return [(first, float(f"{mean:.5g}")) for first, (mean, _) in sorted(self._spans.items())]

    def _merge(self, step: int, value: float, count: int) -> None:
        first = step - step % self._width
        mean, before = self._spans.get(first, (0.0, 0))
        self._spans[first] = mean + (value - mean) * (count / (before + count)), before + count
