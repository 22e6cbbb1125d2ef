"""What the driver has planned for a node: its processes, its standby and the outputs to collect."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

from ranklaunch.wire.messages import Message


class WatchOrder(Message):
    """Where an unchanged script writes its checkpoints."""

    cwd: str
    pattern: str
    skipped: Sequence[str] = ()
    may_be_folders: bool = False  # which the agents watch, in place of one rank's supervisor
    done: str | None = None
    in_place: bool = False
    since: float = 0  # by the node's clock; older folders are another run's


class ProcessOrder(Message):
    """Starts a rank, or the scheduler. With the defaults, it is only run and logged."""

    attempt: int
    rank: int
    argv: Sequence[str]
    env: dict[str, str]
    cwd: str
    secrets: Mapping[str, str]
    local_rank: int = 0  # whose actor supervises it
    standby: str | None = None  # its address
    cpus: Sequence[int] = ()  # none leaves it unbound
    patterns: Sequence[str] = ()  # for metrics in what it prints
    common_lines: bool = False  # whether well-known progress lines are read too
    epochs: tuple[int | None, int] = (None, 0)  # the first epoch and an epoch's length, from earlier attempts
    from_step: int = 0
    watch: WatchOrder | None = None
    likeness_of: str | None = None  # the workdir, if `cwd` is to be a private likeness of it
    written: Sequence[str] = ()  # patterns of files that the likeness must copy, not link
    skipped: Sequence[str] = ()  # folders that no pattern enters


class StandbyOrder(TypedDict):
    python: str  # as the command names it
    interpreter: str  # and its path
    arguments: list[str]  # those that name the script or module
    modules: Sequence[str]  # to import ahead; the first is the framework
    importers: Sequence[str]  # libraries that begin by importing it
    env: dict[str, str]
    cwd: str
    spares: list[list[int]]  # each one's CPUs; none where ranks are forked after the import
    refills: bool  # whether used spares are replaced, for a restart


class OutputsOrder(TypedDict):
    folder: str  # collected whole
    cwd: str
    patterns: Sequence[str]
    skipped: Sequence[str]
    since: float  # by the node's clock; older files in `cwd` stay
