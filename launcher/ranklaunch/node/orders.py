"""What the driver tells a supervisor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict


class SetupOrder(TypedDict):
    setup: str | None
    env: dict[str, str]
    workdir: str
    seconds: float
    python: str | None  # the spec's
    launchers_python: str


class StandbyOrder(TypedDict):
    python: str  # as the command names it
    interpreter: str  # and its path
    arguments: list[str]  # those that name the script or module
    env: dict[str, str]
    cwd: str
    spares: list[list[int]]  # each one's CPUs; none where ranks are forked after the import
    refills: bool  # whether used spares are replaced, for a restart


class ProcessOrder(TypedDict):
    """Starts a rank, or the scheduler."""

    attempt: int
    rank: int
    argv: Sequence[str]
    env: dict[str, str]
    cwd: str
    cpus: Sequence[int]  # none leaves it unbound
    standby: str | None  # its address
    secrets: Mapping[str, str]
    patterns: Sequence[str]  # for metrics in what it prints
    common_lines: bool  # whether well-known progress lines are read too
    epochs: tuple[int | None, int]  # the first epoch and an epoch's length, as earlier attempts showed them
    step_limit: float | Literal["auto"]
    from_step: int
    watch: str | None  # the pattern of its checkpoint files
    mirror: str | None  # the workdir, if `cwd` is to be a private likeness of it
    written: Sequence[str]  # patterns of files that the likeness must copy, not link
    skipped: Sequence[str]  # folders that no pattern enters


class OutputsOrder(TypedDict):
    folder: str  # collected whole
    cwd: str
    patterns: Sequence[str]
    skipped: Sequence[str]
    since: float  # by the node's clock; older files in `cwd` stay
