"""All that the page says about one run, read from its folder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ranklaunch.store.paths import is_inside
from ranklaunch.store.run import RunFolder
from ranklaunch.store.summary import Summary, is_long
from ranklaunch.views.metrics import standing_values
from ranklaunch.views.report import curves, images, logs, ranks, settings, timeline
from ranklaunch.views.summary import troubles

# For the whole page, which they keep under 5 MB. Several runs share them evenly.
_CURVE_POINTS = 24_000
_LOG_BYTES = 1 << 20
_IMAGE_BYTES = 1 << 20
_CURVES = 200
_TABLE_ROWS = 200

_MOST_POINTS_A_CURVE = 2000  # two for each pixel of a wide chart
_MOST_ROWS_A_TABLE = 32


class RunContents:
    def __init__(self, run: RunFolder, runs_on_page: int) -> None:
        """A job that its cluster has not started has a status, and maybe no file at all."""
        self.status = status = run.status()
        events = list(run.events())
        reports = timeline.Reports()
        summary = Summary.of(run) if is_long(run) else None
        values = summary.samples() if summary else standing_values(reports.noting(run.metrics()))
        for number, ends in summary.ends.items() if summary else ():
            reports.first[number], reports.last[number] = ends
        self.most_rows = min(_MOST_ROWS_A_TABLE, max(4, _TABLE_ROWS // runs_on_page))

        names = curves.in_reading_order(values)[: max(4, _CURVES // runs_on_page)]
        points = min(_MOST_POINTS_A_CURVE, max(2, _CURVE_POINTS // runs_on_page // max(1, len(names))))
        stretches = summary.stretches() if summary else {}
        self.curves = {
            name: curves.of_stretches(stretches[name], points)
            if summary
            else curves.thinned(values[name], points)
            for name in names
        }
        self.metrics_left_out = len(values) - len(names)

        self.attempts = timeline.attempts_of(events, reports, status)
        self.timeline = timeline.rows(self.attempts[-self.most_rows :])
        self.last_steps = {number: point["step"] for number, point in reports.last.items()}
        self.restarts = sorted({point["step"] for number, point in reports.first.items() if number > 1})
        self.remarks = [event for event in events if event["kind"] in ("note", "warning")]
        self.saves = {event["step"]: event for event in events if event["kind"] == "checkpoint"}

        self.troubles = list(troubles(status))
        self.stragglers = status.get("stragglers", [])
        blamed = [status["cause"], *(attempt.cause for attempt in self.attempts), *self.stragglers]
        notable = {blame["rank"] for blame in blamed if blame}
        self.ranks = ranks.rank_table(status, values, notable, self.most_rows)
        self.log = logs.excerpt(run, notable, _LOG_BYTES // runs_on_page)
        self.gallery = images.gallery(run.path, events, _IMAGE_BYTES // runs_on_page)

        has_spec = run.spec_file.is_file() and is_inside(run.path, run.spec_file)
        self.spec = run.spec_file.read_text("utf-8", "replace") if has_spec else ""
        made_by = run.record().get("version") if run.is_run() else None
        self.versions = ({"ranklaunch": made_by} if made_by else {}) | status.get("versions", {})
        self.settings = settings.settings_of(self.spec, self.versions) | settings.origins_of(run)

    @property
    def seconds(self) -> float:
        return sum(attempt.duration for attempt in self.attempts)

    def for_script(self) -> Mapping[str, Any]:
        return {
            "restarts": self.restarts,
            "streams": self.log.streams,
            "lines": self.log.lines,
        }
