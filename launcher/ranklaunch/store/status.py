"""The keys of status.json, with what the manual says of each. Only `driver.recorder` changes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

from ranklaunch.wire.events import Phase, Usage


class RankRow(Usage, total=False):
    rank: int
    host: str
    device: int
    pid: int | None
    supervisor_pid: int
    agent_pid: int
    phase: Phase
    step: int | None
    step_seconds: float | None
    data_seconds: float | None
    compute_seconds: float | None


class RescueFolder(TypedDict, total=False):
    host: str
    path: str
    scratch: str
    attempt: int
    is_away: bool  # its host was missing among the nodes, and the user has been told


class ExcludedNode(TypedDict):
    host: str
    address: str
    reason: str


class Status(TypedDict, total=False):
    state: Annotated[str, "`pending`, `running`, `succeeded`, `failed`, `stopped` or `lost`"]
    exit_code: Annotated[int | None, "Null until the run ends"]
    cause: Annotated[dict[str, Any] | None, "Why it failed, or that `timeouts.total` stopped it; else null"]
    ended: Annotated[float | None, "The Unix time of its end, or null"]
    attempts: Annotated[int, "How many have started, over all resumes"]
    restarts: Annotated[dict[str, int], "Their number for each kind of cause, since the last resume"]
    excluded_nodes: Annotated[list[ExcludedNode], "Bad nodes, each with `host`, `address` and `reason`"]
    spare_nodes: Annotated[list[str], "The hosts that wait ready"]
    debugging: Annotated[list[int], "The ranks that wait in `breakpoint()`"]
    phase: Annotated[Phase | None, "As in the `phase` events; null once the run has ended"]
    device: Annotated[str | None, "`cpu`, `gpu` or `ascend`; null until the first ranks start"]
    ranks: Annotated[list[RankRow], "One entry for each rank"]
    scheduler: Annotated[RankRow, "The `pid` of MindSpore's scheduler and, once it has ended, its `phase`"]
    replicas: Annotated[str, "`identical`, `diverged` or `unchecked`"]
    versions: Annotated[dict[str, str], "Of `ranklaunch`, `Ray`, and the ranks' `Python` and framework"]
    step: Annotated[int | None, "The current attempt's step, or null"]
    furthest_step: Annotated[int, "The highest step of any attempt, or -1"]
    total_steps: Annotated[int | None, "The planned number of steps, or null"]
    epochs: Annotated[list[int | None], "The first epoch's number and an epoch's length, as the log shows"]
    metrics: Annotated[dict[str, float | str], "Each metric's latest value, as the mean over the ranks"]
    goodput: Annotated[dict[str, float], "How the run's time was spent"]
    pace: Annotated[dict[str, float | None], "The speed; empty until an attempt's steps span a second"]
    loss_trend: Annotated[list[tuple[int, float]], "Up to 64 pairs of a step and the mean loss from there"]
    stragglers: Annotated[list[dict[str, Any]], "The slow ranks, the costliest first"]
    scores: Annotated[Mapping[int, float], "The checkpoints' scores by step, with `checkpoints.best`"]
    non_finite: Annotated[Mapping[str, object] | None, "Null unless a loss is NaN or infinite now"]
    best_step: Annotated[int | None, "The step of the best checkpoint, or null"]
    mirror: Annotated[str | None, "The mirror's URL, or null"]
    preempted: Annotated[bool, "Whether Slurm's warning stopped the run"]
    rescue_folders: Annotated[list[RescueFolder], "Where outputs stay on a node until they are collected"]
