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
    lines = ["| Measure | ranklaunch | Baseline | Ratio | Target | Met |", "|---|---|---|---|---|---|"]
    for row in rows:
        baseline = f"{row.baseline_name}: {_spread(row.baseline, row.unit)}" if row.baseline else ""
        limits = [("at most", row.at_most), ("at least", row.at_least)]
        target = ", ".join(f"{word} {limit:,g}" for word, limit in limits if limit is not None)
        ratio = _number(row.figure) if row.baseline else ""
        met = ("yes" if row.is_met else "**no**") if target else ""
        cells = [row.measure, _spread(row.ours, row.unit), baseline, ratio, target, met]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _spread(samples: Sequence[float], unit: str) -> str:
    if len(samples) == 1:
        return f"{_number(samples[0])} {unit}"
    return f"{_number(median(samples))} {unit} ({_number(min(samples))} to {_number(max(samples))})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
