"""What the state machine hears, and what it orders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field

from ranklaunch.control.bad_nodes import Judgement
from ranklaunch.control.failures import Cause, Failure
from ranklaunch.plan.placement import NodeName
from ranklaunch.wire.events import AtBarrier as AtBarrier
from ranklaunch.wire.events import AttemptEvent as AttemptEvent
from ranklaunch.wire.events import Digested as Digested
from ranklaunch.wire.events import EnteredPhase as EnteredPhase
from ranklaunch.wire.events import Joined as Joined
from ranklaunch.wire.events import MadeOptimizer as MadeOptimizer
from ranklaunch.wire.events import RankEvent as RankEvent
from ranklaunch.wire.messages import Message
from ranklaunch_worker.protocol import SCHEDULER as SCHEDULER


class Started(AttemptEvent):
    world_size: int
    from_step: int | None  # of the checkpoint that was handed back
    nodes: Sequence[NodeName] = field(default=(), repr=False)  # by rank


class Stepped(RankEvent):
    step: int


class InDebugger(RankEvent):
    waits: bool


class Printed(RankEvent):
    pass


class Exited(RankEvent):
    failure: Failure | None


class CheckpointArrived(RankEvent):
    """A rank's part is whole on the driver's disk."""

    step: int
    is_part: bool = False  # every rank writes one, whatever `checkpoints.ranks` says


class Failed(AttemptEvent):
    failure: Failure


class StopAgreed(AttemptEvent):
    pass


class CutShort(AttemptEvent):
    """A stop did not wait for all outputs."""


class NodesAreBack(AttemptEvent):
    """A job that has shrunk could be larger."""


class StacksTaken(AttemptEvent):
    frames: Mapping[int, Sequence[str]]
    suspended: Sequence[int]


class Settled(AttemptEvent):
    """No process of the attempt is left, and all that it wrote is in the run folder."""


class StopRequested(Message):
    exit_code: int
    at_once: bool = False


class Tick(Message):
    pass


Event = AttemptEvent | StopRequested | Tick


class StartAttempt(Message):
    attempt: int


class ReleaseBarrier(Message):
    ranks: tuple[int, ...]


class AskToStop(Message):
    pass


class TakeStacks(Message):
    pass


class Commit(Message):
    step: int
    set_aside: bool = False  # it lies behind the newest, so it must not push that out


class EndAttempt(Message):
    pass


class Tell(Message):
    text: str
    warning: bool = False


class Restart(Message):
    """An attempt failed and another will follow."""

    cause: Cause
    delay: float


class Judge(Message):
    """What the last failure says about the nodes."""

    judgement: Judgement


class Grow(Message):
    """The next attempt is to have more nodes."""


class Finish(Message):
    state: str
    exit_code: int
    cause: Cause | None = None
    replicas: str = "unchecked"


_WithinAnAttempt = StartAttempt | ReleaseBarrier | AskToStop | TakeStacks | Commit | EndAttempt | Tell
Action = _WithinAnAttempt | Judge | Restart | Grow | Finish
