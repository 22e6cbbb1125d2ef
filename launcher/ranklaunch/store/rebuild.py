"""A run's status as its events and metrics tell it, for when status.json is damaged, as after a power cut."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ranklaunch.curves import Curve, json_number

# Keys of the status that nothing else in the folder shows. A `status` event records each change of them.
RECORDED_KEYS = ("device", "total_steps", "epochs", "scores", "best_step", "rescue_folders", "excluded_nodes")
_NO_RANK = dict.fromkeys(("host", "device", "pid", "supervisor_pid", "agent_pid", "phase"))


def rebuilt_status(
    events: Iterable[Mapping[str, Any]], points: Iterable[Mapping[str, Any]]
) -> dict[str, Any]:
    """Only what they tell; a run without a last `finished` counts as running."""
    status: dict[str, Any] = {
        "state": "pending",
        "attempts": 0,
        "exit_code": None,
        "cause": None,
        "ended": None,
    }
    ranks, started = 0, 0
    for event in events:
        if event["kind"] == "status":
            status |= {key: event[key] for key in RECORDED_KEYS if key in event}
        elif event["kind"] == "finished":
            status |= {key: event[key] for key in ("state", "exit_code", "cause", "replicas") if key in event}
            status["ended"] = event["time"]
        elif event["kind"] == "attempt" or (
            event["kind"] == "phase" and event["attempt"] > status["attempts"]
        ):
            status |= {"state": "running", "attempts": event["attempt"]}
            status |= dict.fromkeys(("exit_code", "cause", "ended"))
        if event["kind"] == "attempt":
            ranks, started, status["step"] = event["ranks"], event["attempt"], event["from_step"]
    steps: dict[int, int] = {}  # by rank, in the last attempt
    latest: dict[str, tuple[int, Curve]] = {}  # by name: the last attempt that reported it
    for point in points:
        status["furthest_step"] = max(status.get("furthest_step", -1), point["step"])
        if point["attempt"] == started:
            steps[point["rank"]] = point["step"]
        if (name := point["name"]) not in latest or point["attempt"] > latest[name][0]:
            latest[name] = point["attempt"], Curve(length=1)
        latest[name][1].add(point["step"], point["rank"], float(point["value"]))
    if steps:
        status["step"] = max(steps.values())
    status["ranks"] = [{"rank": rank, "step": steps.get(rank), **_NO_RANK} for rank in range(ranks)]
    status["metrics"] = {name: json_number(curve.last_mean) for name, (_, curve) in latest.items()}
    return status
