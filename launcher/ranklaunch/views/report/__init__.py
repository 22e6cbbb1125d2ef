"""One self-contained HTML page about a run, or comparing several."""

from __future__ import annotations

from collections.abc import Sequence

from ranklaunch.store.run import RunFolder

PARTS = ("events.jsonl", "logs", "metrics", "images")  # what the copy of a submitted run must hold


def report_html(runs: Sequence[RunFolder]) -> str:
    # Late, since Jinja2 and Pillow would slow every command, and a submitted job's head has neither.
    from ranklaunch.views.report.page import render

    return render(runs)
