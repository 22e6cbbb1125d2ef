"""A metric as the page draws it: the ranks' mean and spread, thinned so that every spike stays."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ranklaunch.curves import Curve
from ranklaunch.store.summary import Stretch
from ranklaunch.views.summary import TIMINGS


@dataclass
class Drawing:
    """None stands where nothing is finite, and breaks the line."""

    reported: int  # steps, before thinning
    steps: list[int] = field(default_factory=list)
    mean: list[float | None] = field(default_factory=list)
    low: list[float | None] = field(default_factory=list)
    high: list[float | None] = field(default_factory=list)
    non_finite: list[tuple[int, str]] = field(default_factory=list)


def in_reading_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name != "loss", name[:4] != "val/", name in TIMINGS, name))


def thinned(values: Curve, most_points: int) -> Drawing:
    """Each stretch of steps keeps its lowest and highest mean, with the extremes of any rank in it."""
    mean = values.means()
    steps, curve = list(mean), Drawing(len(mean))
    width = 1 if len(steps) <= most_points else math.ceil(2 * len(steps) / most_points)
    for start in range(0, len(steps), width):
        stretch = steps[start : start + width]
        finite = [step for step in stretch if math.isfinite(mean[step])]
        if len(finite) < len(stretch):
            firsts = {str(mean[step]): step for step in reversed(stretch) if not math.isfinite(mean[step])}
            curve.non_finite += [(step, json.dumps(mean[step])) for step in sorted(firsts.values())]
        kept = {step for step in (steps[0], steps[-1]) if step in stretch}
        if finite:
            kept |= {min(finite, key=mean.__getitem__), max(finite, key=mean.__getitem__)}
        of_ranks = [value for step in finite for value in values.steps[step].by_rank.values()]
        for step in sorted(kept) or stretch[:1]:
            is_finite = math.isfinite(mean[step])
            curve.steps.append(step)
            curve.mean.append(_short(mean[step]) if is_finite else None)
            curve.low.append(_short(min(of_ranks)) if is_finite else None)
            curve.high.append(_short(max(of_ranks)) if is_finite else None)
    return curve


def of_stretches(stretches: Sequence[Stretch], most_points: int) -> Drawing:
    """The same from a long run's summary."""
    width, curve = math.ceil(2 * len(stretches) / most_points), Drawing(sum(one.steps for one in stretches))
    for start in range(0, len(stretches), width):
        one = functools.reduce(Stretch.joined, stretches[start : start + width])
        if one.non_finite:
            curve.non_finite.append((one.non_finite[0], json.dumps(one.non_finite[1])))
        ends = [
            end for end in (stretches[0].first, stretches[-1].last) if one.first[0] <= end[0] <= one.last[0]
        ]
        for step, mean in sorted(dict([one.lowest, one.highest, *ends]).items()):
            curve.steps.append(step)
            for column, value in ((curve.mean, mean), (curve.low, one.low), (curve.high, one.high)):
                column.append(_short(value) if math.isfinite(mean) else None)
    return curve


def _short(value: float) -> float:
    return float(f"{value:.6g}")
