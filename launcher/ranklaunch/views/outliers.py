"""Choosing the ranks to show when there is no room for all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from statistics import median_low
from typing import Any

Row = Mapping[str, Any]
_TIMES = ("step_seconds", "data_seconds", "compute_seconds")
_PERCENTAGES = ("cpu_percent", "card_percent")
_MEASURES = (*_TIMES, *_PERCENTAGES, "memory_bytes", "card_memory_bytes")
_BEHIND_SECONDS = 2.0  # less may be only the delay of its news


def typical_row(rows: Sequence[Row]) -> dict[str, Any]:
    """The commonest phase, and the median of each number."""
    typical = {"phase": Counter(row["phase"] for row in rows).most_common(1)[0][0]}
    for name in ("step", *_MEASURES):
        values = [row[name] for row in rows if row.get(name) is not None]
        typical[name] = median_low(values) if values else None
    return typical


def outliers(rows: Sequence[Row], stragglers: Collection[int], count: int) -> list[Row]:
    """Failed ranks, stragglers, ranks that are behind or in another phase, then the furthest from typical."""
    typical = typical_row(rows)

    def distance(row: Row, name: str) -> float:
        # Against the whole step or the whole device: twice a negligible wait is still negligible.
        whole = (typical["step_seconds"] if name in _TIMES else typical[name]) or 1
        return float(abs(row[name] - typical[name]) / (max(whole, 100) if name in _PERCENTAGES else whole))

    def oddness(row: Row) -> tuple[float, ...]:
        steps_behind = (typical["step"] or 0) - (row["step"] or 0)
        return (
            row["phase"] == "failed",
            row["rank"] in stragglers,
            steps_behind > 1 and steps_behind * (typical["step_seconds"] or 1) > _BEHIND_SECONDS,
            row["phase"] != typical["phase"],
            max((distance(row, name) for name in _MEASURES if row.get(name) is not None), default=0),
        )

    return sorted(sorted(rows, key=oddness, reverse=True)[:count], key=lambda row: row["rank"])
