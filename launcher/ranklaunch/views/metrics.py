"""Metrics as one curve each, as a summary table, and as CSV."""

from __future__ import annotations

import csv
import math
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

from ranklaunch.views.summary import number, table

Point = Mapping[str, Any]
COLUMNS = ("attempt", "rank", "step", "time", "name", "value")


def curves(points: Iterable[Point]) -> dict[str, dict[int, float]]:
    """For each metric, the ranks' mean at each step. A later attempt replaces what it goes back on."""
    by_name: dict[str, dict[int, dict[int, float]]] = {}
    attempt = 0
    for point in points:
        if point["attempt"] != attempt:
            attempt = point["attempt"]
            by_name = {
                name: {s: v for s, v in steps.items() if s <= point["step"]}
                for name, steps in by_name.items()
            }
        by_name.setdefault(point["name"], {}).setdefault(point["step"], {})[point["rank"]] = float(
            point["value"]
        )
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
    writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
    writer.writeheader()
    for point in points:
        is_formula = point["name"].startswith(("=", "+", "-", "@", "\t", "\r"))  # to a spreadsheet
        writer.writerow({**point, "name": f"'{point['name']}" if is_formula else point["name"]})
