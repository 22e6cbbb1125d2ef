"""Metrics as one curve each, as a summary table, and as CSV."""

from __future__ import annotations

import codecs
import csv
import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO

from ranklaunch.curves import Curve
from ranklaunch.store.run import POINT_KEYS, RunFolder
from ranklaunch.store.summary import Summary, is_long
from ranklaunch.views.summary import number, table
from ranklaunch.views.terminal import harmless

Point = Mapping[str, Any]
_NOT_TAKEN_AS_TEXT = re.compile(
    r"^(?=[\W\d])"  # formulas, numbers, amounts, times and most dates
    r"|^(?=(?:true|false) *$)"
    r"|^(?=(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|ober|t?ember)?"
    r"[ ./-]*\d[\d ,./-]*$)"
    r'|(?<=[;\t\n])(?=[ "]*[=+@-])',  # where a cell starts if the locale's separator is not the comma
    re.IGNORECASE,
)


def standing_values(points: Iterable[Point]) -> dict[str, Curve]:
    """By metric, in no order. A later attempt replaces what it goes back on."""
    by_name: defaultdict[str, Curve] = defaultdict(Curve)
    attempt = 0
    renewed: set[tuple[str, int]] = set()
    first_step = -math.inf  # of this attempt; up to there, earlier attempts have left values
    for point in points:
        name, step = point["name"], point["step"]
        if point["attempt"] != attempt:
            attempt, first_step, renewed = point["attempt"], step, set()
            for curve in by_name.values():
                curve.go_back_to(first_step)
        if step <= first_step and (name, step) not in renewed:
            renewed.add((name, step))
            by_name[name].steps.pop(step, None)  # no mean mixes attempts, even if this one has fewer ranks
        by_name[name].add(step, point["rank"], float(point["value"]))
    return {name: curve for name, curve in by_name.items() if curve.steps}


def curves(points: Iterable[Point]) -> dict[str, dict[int, float]]:
    """For each metric, the ranks' mean at each step."""
    return {name: curve.means() for name, curve in sorted(standing_values(points).items())}


def summary_table(points: Iterable[Point]) -> str:
    return _table({name: (len(curve), list(curve.items())) for name, curve in curves(points).items()})


def table_of(run: RunFolder) -> str:
    if not (summary := is_long(run) and Summary.of(run)):
        return summary_table(run.metrics())
    return _table(
        {
            name: (sum(one.steps for one in stretches), [p for one in stretches for p in one.points])
            for name, stretches in summary.stretches().items()
        }
    )


def _table(by_name: Mapping[str, tuple[int, list[tuple[int, float]]]]) -> str:
    """Of each metric: its number of steps, and its means by step, with at least the ends and the extremes."""
    rows: list[tuple[object, ...]] = [("metric", "points", "last step", "first", "last", "min", "max")]
    for name, (count, means) in by_name.items():
        numbers = [value for _, value in means if not math.isnan(value)] or [math.nan]
        rows.append(
            (name, count, means[-1][0], *map(number, (means[0][1], means[-1][1], min(numbers), max(numbers))))
        )
    return table(rows) if len(rows) > 1 else "no metrics have been reported"


def write_csv(read_points: Callable[[], Iterable[Point]], file: BinaryIO) -> None:
    """In UTF-8. Excel sees that only by a byte-order mark, which scripts trip over, so ASCII gets none."""
    cell = functools.cache(_as_text_cell)
    is_ascii = all(cell(point["name"]).isascii() for point in read_points())
    rows = codecs.getwriter("utf-8" if is_ascii else "utf-8-sig")(file)
    writer = csv.DictWriter(rows, POINT_KEYS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows({**point, "name": cell(point["name"])} for point in read_points())


def _as_text_cell(name: str) -> str:
    return _NOT_TAKEN_AS_TEXT.sub("'", harmless(name))
