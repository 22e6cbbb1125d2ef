"""A run's status, its cause of failure and the list of runs, as text."""

from __future__ import annotations

import os
import shlex
import socket
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ranklaunch.control.pace import COMPUTE, DATA, SAMPLES, STEP
from ranklaunch.text import rank_ranges, some_of
from ranklaunch.views.terminal import harmless, one_line

Status = Mapping[str, Any]
_LAST_LINES_SHOWN = 10
_LINE_START = 1000  # a supervisor keeps no more of a last line
_SHOWN_ABOVE = "(the whole message is in the rank's output above, and in `launch logs`)"
_METRICS_SHOWN = 6
_STRAGGLERS_SHOWN = 3
TIMINGS = (SAMPLES, STEP, DATA, COMPUTE)


def table(rows: Iterable[Sequence[object]]) -> str:
    from rich.cells import cell_len, set_cell_size  # a Chinese character takes two cells

    cells = [["-" if cell is None else one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells)


def clock(seconds: float) -> str:
    minutes, second = divmod(max(0, round(seconds)), 60)
    return f"{minutes}:{second:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{second:02}"


def number(value: float | str) -> str:
    return f"{float(value):.5g}"


def progress(status: Status) -> str:
    total = f"/{status['total_steps']}" if status["total_steps"] else ""
    metrics = status["metrics"]
    names = sorted(by_interest(metrics), key=lambda name: name != "loss")[:_METRICS_SHOWN]
    shown = (f"{one_line(name)} {number(metrics[name])}" for name in names)
    return "  ".join(filter(None, [f"step {status['step']}{total}", eta(status), *shown]))


def eta(status: Status) -> str:
    """Empty unless the run is on its way to a known last step."""
    seconds = status.get("pace", {}).get("eta_seconds")
    is_under_way = status["state"] == "running" and status.get("phase") in (
        "training",
        "validating",
        "saving",
    )
    return f"ETA {clock(seconds)}" if seconds and is_under_way else ""


def throughput(status: Status) -> str:
    steps, samples = (status["pace"][f"{unit}_per_second"] for unit in ("steps", "samples"))
    rates = [(steps, "steps/s") if steps >= 1 else (1 / steps, "s/step"), (samples, "samples/s")]
    return "  ".join(f"{rate:,.{0 if rate >= 100 else 1}f} {unit}" for rate, unit in rates if rate)


def closing(status: Status) -> str:
    """The outcome, and where the results are."""
    attempts = f" after {status['attempts']} attempts" if status["attempts"] > 1 else ""
    code = f" (exit code {status['exit_code']})" if status["exit_code"] else ""
    rows = [(status["state"], f"{status['id']}{attempts}{code}")]
    if status["step"] is not None:
        rows.append(("reached", progress(status)))
    if len(status["ranks"]) > 1 and status["replicas"] != "unchecked":
        rows.append(("replicas", status["replicas"]))
    stragglers = status.get("stragglers", [])
    rows += [("straggler", found["text"]) for found in stragglers[:_STRAGGLERS_SHOWN]]
    if others := rank_ranges(found["rank"] for found in stragglers[_STRAGGLERS_SHOWN:]):
        rows.append(("also slow", f"rank {others}"))
    rows += troubles(status)
    if status["state"] == "running" and (spares := status.get("spare_nodes")):
        rows.append(("spare", some_of(spares)))
    rows.append(("run folder", status["path"]))
    rows += [(label, status[label]) for label in ("handle", "mirror") if status.get(label)]
    paths = {checkpoint["step"]: checkpoint["path"] for checkpoint in status["checkpoints"]}
    rows.append(("checkpoint", paths[max(paths)] if paths else "none"))
    if status["best_step"] in paths:
        rows.append(("best", paths[status["best_step"]]))
    if status["state"] not in ("pending", "running"):
        rows += [("left on", text) for text in _rescue_folders(status)]
    if status.get("rebuilt"):
        rows.append(("note", "status.json is damaged; this was rebuilt from the run's events"))
    is_unfinished = status["state"] in ("stopped", "lost") or (status["state"] == "failed" and paths)
    if is_unfinished and status.get("resumable", True):
        rows.append(("go on with", f"launch resume {shlex.quote(status.get('handle') or status['path'])}"))
    return "\n".join(f"{label:<11}{text}" for label, text in rows)


def troubles(status: Status) -> Iterator[tuple[str, str]]:
    """What an owner should see even while the run goes on, each with its label."""
    if status["state"] == "running" and (waiting := status.get("debugging")):
        yield "waiting", f"rank {rank_ranges(waiting)} in breakpoint(); attach with `launch debug`"
    if nan := status.get("non_finite"):
        yield "not finite", f"{one_line(nan['name'])} since step {nan['step']}, first on rank {nan['rank']}"
    for node in status.get("excluded_nodes", ()):
        yield "excluded", one_line(f"{node['host']}: {node['reason']}")
    if restarts := status.get("restarts"):
        yield "restarts", ", ".join(f"{count} {kind}" for kind, count in restarts.items())


def _rescue_folders(status: Status) -> Iterator[str]:
    for folder in status.get("rescue_folders", ()):
        if folder["host"] != socket.gethostname():
            yield f"{folder['host']}: {folder['path']} (if it exists: outputs that were not collected)"
        elif places := list(filter(os.path.exists, (folder["path"], folder["scratch"]))):
            yield f"{folder['host']}: {' and '.join(places)} (outputs that were not collected)"


def details(status: Status) -> str:
    parts = [closing(status)]
    if goodput := status["goodput"]:
        uses = ("useful", "startup", "repeated", "recovery", "shutdown")
        spent = ", ".join(f"{use} {clock(goodput[f'{use}_seconds'])}" for use in uses)
        parts[0] += f"\n{'goodput':<11}{goodput['fraction']:.0%} ({spent})"
    if status["ranks"]:
        columns = ("rank", "host", "device", "pid", "phase", "step")
        parts.append(table([columns, *([row[column] for column in columns] for row in status["ranks"])]))
    if status["cause"]:
        parts.append(f"cause: {cause_text(status['cause'])}")
    return harmless("\n\n".join(parts))


def cause_text(cause: Mapping[str, Any], below_output: bool = False) -> str:
    """`below_output` is for a console, on which the rank has already printed a long error."""
    headline = cause["message"]
    if cause["rank"] is not None and cause["kind"] != "node_lost":
        step = "" if cause["step"] is None else f", last step {cause['step']}"
        headline = f"rank {cause['rank']} (host {cause['host']}, device {cause['device']}{step}): {headline}"
    lines = [headline]
    trace = cause["traceback"].rstrip().splitlines()
    in_trace = {line[:_LINE_START] for line in trace}
    printed = [line for line in cause["last_lines"] if line[:_LINE_START] not in in_trace]
    if (
        below_output
        and trace
        and trace[-1][:_LINE_START] in {line[:_LINE_START] for line in cause["last_lines"]}
    ):
        trace = _without_long_message(trace)
        printed = [] if trace[-1] == _SHOWN_ABOVE else printed
    for title, block in (
        ("its last lines", printed[-_LAST_LINES_SHOWN:]),
        ("its stack" if cause["kind"] == "hang" else "its traceback", trace),
    ):
        if block:
            lines += [f"  {title}:", *(f"    {line}" for line in block)]
    if first := cause.get("device_error"):
        lines += [f"  the first error in CANN's log (outputs/rank-{cause['rank']}/cann/):", f"    {first}"]
    if cause["same_on"]:
        lines.append(f"  the same on rank {rank_ranges(cause['same_on'])}")
    for other in cause["others"]:
        said = other["message"].partition("\n")[0]
        lines.append(f"  then rank {rank_ranges(other['ranks'])}: {said[:200]}{'…' * (len(said) > 200)}")
    if cause["gave_up"]:
        lines.append(f"  no further attempt: {cause['gave_up']}")
    if cause["advice"]:
        lines.append(f"  what to try: {cause['advice']}")
    return "\n".join(lines)


def _without_long_message(trace: list[str]) -> list[str]:
    start = max((index for index, line in enumerate(trace) if line.startswith('  File "')), default=0)
    start = next((index for index in range(start, len(trace)) if not trace[index].startswith("  ")), start)
    is_long = len(trace) - start > 1 or len(trace[-1]) > _LINE_START // 2
    return [*trace[:start], _SHOWN_ABOVE] if is_long else trace


def listing(statuses: Sequence[Status]) -> str:
    def row(status: Status) -> list[object]:
        final = [f"{name} {number(status['metrics'][name])}" for name in by_interest(status["metrics"])[:1]]
        created = time.strftime("%Y-%m-%d %H:%M", time.localtime(status["created"]))
        return [
            status["id"],
            status["state"],
            created,
            status["step"],
            "".join(final),
            " ".join(status["overrides"]),
        ]

    return table([("run", "state", "created", "step", "metric", "overrides"), *map(row, statuses)])


def stacks_text(stacks: Sequence[Mapping[str, Any]]) -> str:
    groups: dict[tuple[bool, tuple[str, ...]], list[Mapping[str, Any]]] = {}
    for stack in stacks:
        groups.setdefault((stack["suspended"], tuple(stack["frames"])), []).append(stack)
    parts = []
    for (suspended, frames), members in sorted(groups.items(), key=lambda group: len(group[1])):
        steps = rank_ranges({member["step"] for member in members if member["step"] is not None})
        remarks = "".join([f", step {steps}" if steps else "", ", suspended" if suspended else ""])
        body = [f"    {frame}" for frame in frames] or ["    (no Python stack could be read)"]
        parts.append(
            "\n".join([f"rank {rank_ranges(member['rank'] for member in members)}{remarks}:", *body])
        )
    return harmless("\n\n".join(parts))


def by_interest(metrics: Mapping[str, object]) -> list[str]:
    """Validation, the losses, whatever else there is, and last the timings."""

    def place(name: str) -> tuple[object, ...]:
        is_a_loss = "loss" in name.lower() and name != "loss_scale"
        timing = TIMINGS.index(name) if name in TIMINGS else -1
        return timing, not name.startswith("val/"), name != "loss", not is_a_loss, name

    return sorted(metrics, key=place)
