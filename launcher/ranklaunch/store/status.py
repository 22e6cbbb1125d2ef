"""The keys of status.json. Only `driver.recorder` changes them; docs/run-folder.md says what they mean."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypedDict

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
    state: str
    exit_code: int | None
    cause: dict[str, Any] | None
    ended: float | None
    attempts: int
    restarts: dict[str, int]
    excluded_nodes: list[ExcludedNode]
    spare_nodes: list[str]
    debugging: list[int]
    phase: Phase | None
    device: str | None
    ranks: list[RankRow]
    scheduler: RankRow
    replicas: str
    versions: dict[str, str]
    step: int | None
    furthest_step: int
    total_steps: int | None
    epochs: list[int | None]
    metrics: dict[str, float | str]
    goodput: dict[str, float]
    pace: dict[str, float | None]
    loss_trend: list[tuple[int, float]]
    stragglers: list[dict[str, Any]]
    scores: Mapping[int, float]
    non_finite: Mapping[str, object] | None
    best_step: int | None
    mirror: str | None
    preempted: bool
    rescue_folders: list[RescueFolder]
