"""Filling the template."""

from __future__ import annotations

import base64
import hashlib
import time
from collections.abc import Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup

import ranklaunch
from ranklaunch.store.run import RunFolder, reading
from ranklaunch.views import summary
from ranklaunch.views.report import images, settings, timeline
from ranklaunch.views.report.contents import RunContents
from ranklaunch.views.report.curves import in_reading_order
from ranklaunch.views.terminal import harmless

_ASSETS = Path(__file__).parent / "assets"


def render(folders: Sequence[RunFolder]) -> str:
    runs = []
    for folder in folders:
        with reading(folder.path):
            runs.append(RunContents(folder, len(folders)))
    names = in_reading_order({name for run in runs for name in run.curves})
    charts = [[vars(run.curves[name]) if name in run.curves else None for run in runs] for name in names]
    script = (
        f"/* uPlot\n{_asset('uplot/LICENSE')}*/\n{_asset('uplot/uPlot.iife.min.js')}\n{_asset('page.js')}"
    )
    return _template().render(
        runs=runs,
        names=names,
        differing=settings.differing([run.settings for run in runs]),
        data={
            "charts": charts,
            "runs": [run.for_script() for run in runs],
            "utc_offset": time.localtime().tm_gmtoff,
        },
        style=Markup(_asset("uplot/uPlot.min.css") + _asset("page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        now=time.time(),
        version=ranklaunch.__version__,
        timeline_columns=timeline.COLUMNS,
        longest_side=images.LONGEST_SIDE,
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {
        "cause": summary.cause_text,
        "number": summary.number,
        "duration": _duration,
        "moment": lambda when: time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when)),
        "zone": lambda when: time.strftime("%Z", time.localtime(when)),
        "counted": lambda count, noun: f"{count:,} {noun}{'' if count == 1 else 's'}",
    }
    return environment.get_template("page.html")


def _shown(value: object) -> object:
    return "\N{EN DASH}" if value is None else harmless(value) if type(value) is str else value


def _duration(seconds: float) -> str:
    return f"{max(0.0, seconds):.1f} s" if seconds < 60 else summary.clock(seconds)


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text("utf-8")
