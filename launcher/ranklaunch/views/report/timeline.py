"""Attempts and their phases, laid end to end, so that the days before a `resume` take no room."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ranklaunch.views.metrics import Point

COLUMNS = 1000


@dataclass
class Attempt:
    number: int
    phases: list[tuple[float, str]]  # each with its start
    end: float
    from_step: int | None = None
    outcome: str = "lost"  # unless an event says otherwise
    cause: Mapping[str, Any] | None = None
    saves: list[float] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # by phase

    @property
    def start(self) -> float:
        return self.phases[0][0]

    @property
    def duration(self) -> float:
        return max(0.0, self.end - self.start)


@dataclass
class Row:
    """Places are in columns."""

    attempt: Attempt
    bars: list[tuple[str, int, int]]  # phase, first column and width
    saves: list[int]


class Reports:
    """The first and the last metric point of each attempt, noted while the points pass by."""

    def __init__(self) -> None:
        self.first: dict[int, Point] = {}
        self.last: dict[int, Point] = {}

    def noting(self, points: Iterable[Point]) -> Iterator[Point]:
        for point in points:
            self.first.setdefault(point["attempt"], point)
            self.last[point["attempt"]] = point
            yield point


def attempts_of(
    events: Iterable[Mapping[str, Any]], reports: Reports, status: Mapping[str, Any]
) -> list[Attempt]:
    attempts: list[Attempt] = []
    for event in events:
        kind, when = event["kind"], event["time"]
        if kind in ("phase", "attempt") and not (attempts and attempts[-1].number == event["attempt"]):
            attempts.append(Attempt(event["attempt"], [(when, event.get("phase", "running"))], when))
        if not attempts or kind in ("note", "warning"):  # those may come from the next driver
            continue
        attempt = attempts[-1]
        if attempt.outcome != "lost":
            continue
        if kind == "restart" and event["cause"]["kind"] == "driver_lost":  # told by the next driver
            attempt.cause = event["cause"]
            continue
        attempt.end = when
        if kind == "phase":
            attempt.phases.append((when, event["phase"]))
        elif kind == "attempt":
            attempt.from_step = event["from_step"]
        elif kind == "checkpoint":
            attempt.saves.append(when)
        elif kind == "restart":
            attempt.outcome, attempt.cause = "failed", event["cause"]
        elif kind == "grow":
            attempt.outcome = "stopped"
        elif kind == "finished":
            attempt.outcome = event["state"]
    for attempt in attempts:
        if attempt.outcome == "lost" and attempt.number in reports.last:
            attempt.end = max(attempt.end, reports.last[attempt.number]["time"])
        # A run that is resumed is pending before its next attempt, with the new driver's heartbeat.
        is_resuming = status["state"] == "pending" and attempt.number in reports.last
        if attempt is attempts[-1] and attempt.outcome == "lost" and not is_resuming:
            attempt.end, attempt.outcome = max(attempt.end, status["heartbeat"]), status["state"]
        for (start, phase), (end, _) in itertools.pairwise([*attempt.phases, (attempt.end, "")]):
            attempt.seconds[phase] = attempt.seconds.get(phase, 0.0) + end - start
    return attempts


def rows(attempts: Sequence[Attempt]) -> list[Row]:
    """A column shows the phase at its middle, which bounds the bars of a run that saves at every step."""
    column_seconds = sum(attempt.duration for attempt in attempts) / COLUMNS or 1.0
    laid, before = [], 0.0
    for attempt in attempts:
        first = min(round(before / column_seconds), COLUMNS - 1)
        before += attempt.duration
        width = max(1, round(before / column_seconds) - first)
        starts = [start for start, _ in attempt.phases]
        middles = (attempt.start + (column + 0.5) * column_seconds for column in range(width))
        phases = (attempt.phases[bisect.bisect(starts, middle, lo=1) - 1][1] for middle in middles)
        bars, column = [], first
        for phase, columns in itertools.groupby(phases):
            bars.append((phase, column, len(list(columns))))
            column += bars[-1][2]
        saves = {first + int((when - attempt.start) / column_seconds) for when in attempt.saves}
        laid.append(Row(attempt, bars, sorted(saves)))
    return laid
