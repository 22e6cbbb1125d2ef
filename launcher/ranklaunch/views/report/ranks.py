"""The ranks side by side."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ranklaunch.control.pace import COMPUTE, DATA, STEP
from ranklaunch.curves import Curve
from ranklaunch.views.report.curves import in_reading_order

_COSTS = (DATA, COMPUTE, STEP)
_MOST_COLUMNS = 5


@dataclass
class RankRow:
    facts: Mapping[str, Any]  # its row in the status
    medians: dict[str, float]

    @property
    def step_seconds(self) -> tuple[float, float, float]:
        """Waiting for data, computing, and the rest of a step, which is mostly waiting for peers."""
        data, compute, whole = (max(0.0, self.medians.get(name, 0.0)) for name in _COSTS)
        return data, compute, max(0.0, whole - data - compute)


@dataclass
class RankTable:
    columns: list[str]
    rows: list[RankRow]
    longest_step: float  # 0 if the job reports no costs


def rank_table(
    status: Mapping[str, Any], values: Mapping[str, Curve], notable: Collection[int], most_rows: int
) -> RankTable:
    """If not all fit: the notable ranks, then those whose own work takes longest."""
    names = [name for name in in_reading_order(values) if not name.startswith("val/")]  # the gang's own
    names.sort(key=lambda name: name not in ("loss", *_COSTS))
    columns = in_reading_order(names[:_MOST_COLUMNS])
    medians: defaultdict[int, dict[str, float]] = defaultdict(dict)
    for name in columns:
        for rank, median in _medians(values[name]).items():
            medians[rank][name] = median
    rows = [RankRow(facts, medians[facts["rank"]]) for facts in status["ranks"]]
    rows.sort(key=lambda row: (row.facts["rank"] not in notable, -sum(row.step_seconds[:2])))
    rows = sorted(rows[:most_rows], key=lambda row: row.facts["rank"])
    longest = max((sum(row.step_seconds) for row in rows), default=0.0)
    return RankTable(columns, rows, longest if {*_COSTS[:2]} & {*columns} else 0.0)


def _medians(curve: Curve) -> dict[int, float]:
    """Not means, since a first step that compiles the graph would outweigh hundreds."""
    by_rank: defaultdict[int, list[float]] = defaultdict(list)
    for reports in curve.steps.values():
        for rank, value in reports.by_rank.items():
            if math.isfinite(value):
                by_rank[rank].append(value)
    return {rank: statistics.median(values) for rank, values in by_rank.items()}
