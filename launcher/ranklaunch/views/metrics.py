"""Metrics as one curve each, as a summary table, and as CSV."""

from __future__ import annotations

import csv
import math
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

from ranklaunch.store.run import POINT_KEYS
from ranklaunch.views.summary import number, table
from ranklaunch.views.terminal import harmless

Point = Mapping[str, Any]


def curves(points: Iterable[Point]) -> dict[str, dict[int, float]]:
    """For each metric, the ranks' mean at each step. A later attempt replaces what it goes back on."""
    by_name: dict[str, dict[int, dict[int, float]]] = {}
    attempt = 0
    renewed: set[tuple[str, int]] = set()
    first_step = -math.inf  # of this attempt; up to there, earlier attempts have left values
    for point in points:
        if point["attempt"] != attempt:
            attempt, first_step, renewed = point["attempt"], point["step"], set()
            by_name = {
                name: {s: v for s, v in steps.items() if s <= point["step"]}
                for name, steps in by_name.items()
            }
        name, step = point["name"], point["step"]
        ranks = by_name.setdefault(name, {}).setdefault(step, {})
        if step <= first_step and (name, step) not in renewed:
            renewed.add((name, step))
            ranks.clear()  # no mean mixes attempts, even if this one has fewer ranks
        ranks[point["rank"]] = float(point["value"])
    return {
        name: {step: sum(steps[step].values()) / len(steps[step]) for step in sorted(steps)}
        for name, steps in sorted(by_name.items())
        if steps
    }


def summary_table(points: Iterable[Point]) -> str:
    rows: list[tuple[object, ...]] = [("metric", "points", "last step", "first", "last", "min", "max")]
    for name, curve in curves(points).items():
        values = list(curve.values())
        numbers = [value for value in values if not math.isnan(value)] or [math.nan]
        rows.append(
            (name, len(curve), max(curve), *map(number, (values[0], values[-1], min(numbers), max(numbers))))
        )
    return table(rows) if len(rows) > 1 else "no metrics have been reported"


def write_csv(points: Iterable[Point], file: TextIO) -> None:
    writer = csv.DictWriter(file, POINT_KEYS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for point in points:
        name = harmless(point["name"])
        is_formula = name.startswith(("=", "+", "-", "@", "\t"))  # to a spreadsheet
        writer.writerow({**point, "name": f"'{name}" if is_formula else name})
