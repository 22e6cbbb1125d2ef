"""One self-contained HTML page about a run, or comparing several."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ranklaunch.errors import LaunchError
from ranklaunch.store.run import RunFolder

PARTS = ("events.jsonl", "logs", "metrics", "images")  # what the copy of a submitted run must hold


def report_html(runs: Sequence[RunFolder]) -> str:
    # Late, since Jinja2 and Pillow would slow every command, and a submitted job's head has neither.
    from ranklaunch.views.report.page import render

    return render(runs)


def write(runs: Sequence[RunFolder], file: Path) -> Path:
    """Returns the file's absolute path."""
    page = report_html(runs)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(page, encoding="utf-8")
    except OSError as error:
        raise LaunchError(f"cannot write {file}: {error.strerror}. Choose another place.") from None
    return file.absolute()
