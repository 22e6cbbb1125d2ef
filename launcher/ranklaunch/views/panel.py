"""The live view's lines, from a status. All text goes in as `Text`, so none is taken for markup."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from ranklaunch.store.run import LIVE_STATES
from ranklaunch.text import duration
from ranklaunch.views import summary
from ranklaunch.views.outliers import Row, outliers, typical_row
from ranklaunch.views.summary import Status
from ranklaunch.views.terminal import one_line

MANY_RANKS = 64
_OUTLIERS_SHOWN = 8
_QUIET_SECONDS = 15  # without a step, before the view says so
_LEVELS = "▁▂▃▄▅▆▇█"
_HOST_CELLS = 24, 12  # at most, and where that would cost a column
_STYLES = {
    **dict.fromkeys(("training", "succeeded"), "green"),
    **dict.fromkeys(("validating", "saving"), "cyan"),
    **dict.fromkeys(("failed", "killed", "lost"), "red"),
}


def _bytes(size: float) -> str:
    return f"{size / (1 << 30):.1f}G" if size >= 1000 << 20 else f"{size / (1 << 20):.0f}M"


class _Column(NamedTuple):
    title: str
    key: str
    importance: int  # the least important gives way first
    show: Callable[[Any], str] = str
    is_optional: bool = False  # left out while no rank has a value


_COLUMNS = (
    _Column("rank", "rank", 12),
    _Column("host", "host", 7),
    _Column("dev", "device", 3),
    _Column("phase", "phase", 11),
    _Column("step", "step", 10),
    _Column("step time", "step_seconds", 9, duration),
    _Column("data wait", "data_seconds", 8, duration),
    _Column("compute", "compute_seconds", 2, duration, is_optional=True),
    _Column("CPU", "cpu_percent", 5, "{:.0f}%".format),
    _Column("mem", "memory_bytes", 4, _bytes),
    _Column("card", "card_percent", 6, "{:.0f}%".format, is_optional=True),
    _Column("card mem", "card_memory_bytes", 1, _bytes, is_optional=True),
)


def panel(
    status: Status, checkpoint: Mapping[str, Any] | None, elapsed: float, size: os.terminal_size
) -> list[str]:
    """With colours. `checkpoint` is the last such event. A third of the height is left to the log."""
    width, height = max(1, size.columns - 1), size.lines * 2 // 3 - 1
    lines = [_title(status, elapsed, width), _progress(status, width), _metrics(status, width)]
    lines += [_speed(status, checkpoint), *_stragglers(status)]
    lines += [Text(f"{label} {text}", "yellow") for label, text in summary.troubles(status)]
    lines += _ranks(status, width, height - len(lines))
    console = Console(
        file=io.StringIO(), width=width, height=size.lines, force_terminal=True, color_system="standard"
    )
    with console.capture() as captured:
        for line in [line for line in lines if line][: max(0, height)]:
            console.print(line, no_wrap=True, overflow="ellipsis")
    return captured.get().splitlines()


def _title(status: Status, elapsed: float, width: int) -> Text:
    doing = one_line((status["state"] in LIVE_STATES and status.get("phase")) or status["state"])
    attempt = f"  attempt {status['attempts']}" if status["attempts"] > 1 else ""
    facts = Text.assemble(
        "  ", (doing, _STYLES.get(doing, "yellow")), f"{attempt}  {summary.clock(elapsed)} "
    )
    name = Text(one_line(status["id"]), "bold")
    name.truncate(max(8, width - facts.cell_len - 3), overflow="ellipsis")
    title = Text.assemble(("── ", "dim"), name, facts)
    return title.append("─" * (width - title.cell_len), "dim")


def _progress(status: Status, width: int) -> Text:
    step, total = status["step"], status["total_steps"]
    if step is None:
        return Text("no step yet", "dim")
    if not total or total < 0:
        return Text(f"step {step}")
    done = min(1.0, step / total)
    before, after = f"step {step}/{total} ", f" {int(100 * done):3}%  {summary.eta(status):<12}"
    length = max(0, min(80, width - len(before) - len(after)))
    filled = int(length * done)
    return Text.assemble(before, ("━" * filled, "green"), ("─" * (length - filled), "dim"), after.rstrip())


def _metrics(status: Status, width: int) -> Text:
    metrics, line = status["metrics"], Text()
    if "loss" in metrics:
        trend = _sparkline([value for _, value in status.get("loss_trend", ())], min(64, width // 3))
        line = Text.assemble(f"loss {summary.number(metrics['loss']):<9} ", (trend, "cyan"), "  ")
    for name in summary.by_interest(metrics):
        entry = f"{one_line(name)} {summary.number(metrics[name])}  "
        if name != "loss" and name not in summary.TIMINGS and line.cell_len + cell_len(entry) - 2 <= width:
            line.append(entry)
    line.right_crop(2 if line else 0)
    return line


def _sparkline(values: Sequence[float], cells: int) -> str:
    count = min(len(values), cells)
    spans = [values[len(values) * cell // count : len(values) * (cell + 1) // count] for cell in range(count)]
    means = [sum(span) / len(span) for span in spans]
    low, high = min(means, default=0), max(means, default=0)
    return "".join(_LEVELS[round((mean - low) / (high - low or 1) * (len(_LEVELS) - 1))] for mean in means)


def _speed(status: Status, checkpoint: Mapping[str, Any] | None) -> Text:
    pace, is_live = status.get("pace") or {}, status["state"] in LIVE_STATES
    parts = [Text(summary.throughput(status))] if pace else []
    # By the driver's own clock, since this machine's may differ.
    quiet = status["heartbeat"] - pace["stepped_at"] if pace and is_live else 0
    if quiet > _QUIET_SECONDS and quiet * pace["steps_per_second"] > 3:
        parts = [Text(f"no step for {summary.clock(quiet)}", "yellow")]
    if checkpoint:
        age = f", {summary.clock(status['heartbeat'] - checkpoint['time'])} ago" if is_live else ""
        parts.append(Text(f"checkpoint: step {checkpoint['step']}{age}"))
    else:
        parts.append(Text("no checkpoint", "dim"))
    return Text("  ").join(parts)


def _stragglers(status: Status) -> Iterator[Text]:
    if slow := [found for found in status.get("stragglers", ()) if found["ongoing"]]:
        worst, more = slow[0], f" (and {len(slow) - 1} more)" if len(slow) > 1 else ""
        yield Text(
            f"rank {worst['rank']} is slow{more}: {one_line(worst['reason'])} "
            f"+{duration(worst['excess_seconds'])} a step ({worst['share']:.0%}), "
            f"{duration(worst['lost_seconds'])} lost",
            "yellow",
        )


def _ranks(status: Status, width: int, height: int) -> list[Text]:
    rows: Sequence[Row] = status["ranks"]
    slow = {found["rank"] for found in status.get("stragglers", ()) if found["ongoing"]}
    footer = []
    if len(rows) >= min(MANY_RANKS, height):
        if height < 4:
            return []
        shown = outliers(rows, slow, min(_OUTLIERS_SHOWN, height - 3))
        footer = [Text(f"the {len(shown)} most unusual of {len(rows)} ranks, and the median of all", "dim")]
        rows = [*shown, typical_row(rows) | {"rank": "all", "host": "", "device": ""}]
    return _table(rows, slow, width) + footer if rows else []


def _table(rows: Sequence[Row], slow: set[int], width: int) -> list[Text]:
    cells = {
        column: [
            "-" if row.get(column.key) is None else one_line(column.show(row[column.key])) for row in rows
        ]
        for column in _COLUMNS
        if not column.is_optional or any(row.get(column.key) is not None for row in rows)
    }
    widths, gap = _fit(
        {column: max(map(cell_len, [column.title, *cells[column]])) for column in cells}, width
    )

    def line(texts: Mapping[_Column, str], style: str) -> Text:
        parts = []
        for column, cells_wide in widths.items():
            text = texts[column]
            if column.key == "host" and cell_len(text) > cells_wide:  # hosts differ at their ends
                text = "…" + text[1 - cells_wide :]
            part = Text(text, _STYLES.get(text, "") if column.key == "phase" else "")
            part.align("left" if column.key in ("host", "phase") else "right", cells_wide)
            parts.append(part)
        return Text(" " * gap, style).join(parts)

    return [line({column: column.title for column in widths}, "bold")] + [
        line({column: cells[column][index] for column in widths}, "yellow" if row["rank"] in slow else "")
        for index, row in enumerate(rows)
    ]


def _fit(wanted: Mapping[_Column, int], width: int) -> tuple[dict[_Column, int], int]:
    """The columns that stay, with their widths, and the gap between them."""
    columns = list(wanted)
    while True:
        for gap, host in ((2, _HOST_CELLS[0]), (2, _HOST_CELLS[1]), (1, _HOST_CELLS[1])):
            widths = {c: min(wanted[c], host) if c.key == "host" else wanted[c] for c in columns}
            if sum(widths.values()) + gap * (len(widths) - 1) <= width or len(widths) == 1:
                return widths, gap
        columns.remove(min(columns, key=lambda column: column.importance))
