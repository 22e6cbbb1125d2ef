"""One row of the table: our samples beside the baseline's, and the target for their medians."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    measure: str
    unit: str
    ours: Sequence[float]
    baseline_name: str = ""  # without a baseline, the target is for our own median
    baseline: Sequence[float] = ()
    at_most: float | None = None
    at_least: float | None = None

    @property
    def figure(self) -> float:
        return median(self.ours) / (median(self.baseline) if self.baseline else 1)

    @property
    def is_met(self) -> bool:
        return (self.at_most is None or self.figure <= self.at_most) and (
            self.at_least is None or self.figure >= self.at_least
        )


def alternate(rounds: int, *contenders: Callable[[], T]) -> list[list[T]]:
    """Each contender's samples. They take turns at going first, so that a drift of the machine hits all."""
    samples: list[list[T]] = [[] for _ in contenders]
    for number in range(rounds):
        for offset in range(len(contenders)):
            turn = (number + offset) % len(contenders)
            samples[turn].append(contenders[turn]())
    return samples


def table(rows: Sequence[Row]) -> str:
    lines = ["| Measure | ranklaunch | Baseline | Ratio |", "|---|---|---|---|"]
    for row in rows:
        baseline = f"{row.baseline_name}: {_spread(row.baseline, row.unit)}" if row.baseline else ""
        lines.append(f"| {row.measure} | {_spread(row.ours, row.unit)} | {baseline} | {_ratio(row)} |")
    return "\n".join(lines)


def misses(rows: Sequence[Row]) -> list[str]:
    return [
        f"{row.measure}: {_number(row.figure)} misses the target of {row.at_most or row.at_least:,g}"
        for row in rows
        if not row.is_met
    ]


def _ratio(row: Row) -> str:
    """Of the medians, then the lowest and highest of a single round."""
    if not row.baseline:
        return ""
    each = [ours / theirs for ours, theirs in zip(row.ours, row.baseline, strict=False)]
    return _number(row.figure) + (f" ({_number(min(each))} to {_number(max(each))})" if len(each) > 1 else "")


def _spread(samples: Sequence[float], unit: str) -> str:
    if len(samples) == 1:
        return f"{_number(samples[0])} {unit}"
    return f"{_number(median(samples))} {unit} ({_number(min(samples))} to {_number(max(samples))})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
