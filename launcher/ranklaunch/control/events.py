"""What the state machine hears, and what it orders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ranklaunch.control.failures import Cause, Failure
from ranklaunch_worker.protocol import SCHEDULER as SCHEDULER


@dataclass(frozen=True)
class AttemptEvent:
    """One from an older attempt decides nothing."""

    attempt: int


@dataclass(frozen=True)
class RankEvent(AttemptEvent):
    rank: int


@dataclass(frozen=True)
class Started(AttemptEvent):
    world_size: int
    from_step: int | None  # of the checkpoint that was handed back


@dataclass(frozen=True)
class Stepped(RankEvent):
    step: int


@dataclass(frozen=True)
class EnteredPhase(RankEvent):
    phase: str


@dataclass(frozen=True)
class Printed(RankEvent):
    pass


@dataclass(frozen=True)
class Joined(RankEvent):
    """It is in the collective group."""


@dataclass(frozen=True)
class MadeOptimizer(RankEvent):
    pass


@dataclass(frozen=True)
class Digested(RankEvent):
    digest: str
    basis: str  # digests can be compared only where this is equal


@dataclass(frozen=True)
class AtBarrier(RankEvent):
    is_main: bool  # if not, the rank's command may go on after this process


@dataclass(frozen=True)
class Exited(RankEvent):
    failure: Failure | None


@dataclass(frozen=True)
class CheckpointArrived(RankEvent):
    """A rank's part is whole on the driver's disk."""

    step: int


@dataclass(frozen=True)
class Failed(AttemptEvent):
    failure: Failure


@dataclass(frozen=True)
class StopAgreed(AttemptEvent):
    pass


@dataclass(frozen=True)
class CutShort(AttemptEvent):
    """A stop did not wait for all outputs."""


@dataclass(frozen=True)
class StacksTaken(AttemptEvent):
    frames: Mapping[int, Sequence[str]]
    suspended: Sequence[int]


@dataclass(frozen=True)
class Settled(AttemptEvent):
    """No process of the attempt is left, and all that it wrote is in the run folder."""


@dataclass(frozen=True)
class StopRequested:
    exit_code: int
    at_once: bool = False


@dataclass(frozen=True)
class Tick:
    pass


Event = AttemptEvent | StopRequested | Tick


@dataclass(frozen=True)
class StartAttempt:
    attempt: int


@dataclass(frozen=True)
class ReleaseBarrier:
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class AskToStop:
    pass


@dataclass(frozen=True)
class TakeStacks:
    pass


@dataclass(frozen=True)
class Commit:
    step: int
    set_aside: bool = False  # it lies behind the newest, so it must not push that out


@dataclass(frozen=True)
class EndAttempt:
    pass


@dataclass(frozen=True)
class Tell:
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Restart:
    """An attempt failed and another will follow."""

    cause: Cause
    delay: float


@dataclass(frozen=True)
class Finish:
    state: str
    exit_code: int
    cause: Cause | None = None
    replicas: str = "unchecked"


Action = (
    StartAttempt | ReleaseBarrier | AskToStop | TakeStacks | Commit | EndAttempt | Tell | Restart | Finish
)
