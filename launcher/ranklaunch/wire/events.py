"""What a node tells the driver. Times are by the node's clock."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import TypedDict

from ranklaunch.files import FileEntry
from ranklaunch.wire.messages import Message, Problem

Point = tuple[float, int, Mapping[str, float]]  # a time, a step and its metrics


class Phase(str, Enum):
    STARTING = "starting"
    CONNECTING = "connecting"
    PREPARING = "preparing"
    TRAINING = "training"
    VALIDATING = "validating"
    SAVING = "saving"
    WAITING = "waiting"  # at the exit barrier
    CONTINUING = "continuing"  # a program or a `Model.train` has ended, and what follows has shown no step
    EXITING = "exiting"  # past the barrier
    DONE = "done"
    EXITED = "exited"
    FAILED = "failed"
    KILLED = "killed"
    ENDING = "ending"  # only of the whole gang

    __str__ = str.__str__


class ProgramError(TypedDict, total=False):
    code: int
    time: float
    message: str
    traceback: str
    exception: str  # its class
    vanished: bool  # gone without a word, as after a signal


class Usage(TypedDict, total=False):
    cpu_percent: int | None
    memory_bytes: int | None
    card_percent: int | None
    card_memory_bytes: int | None


class AttemptEvent(Message):
    attempt: int  # one from an older attempt decides nothing


class RankEvent(AttemptEvent):
    rank: int


class Output(RankEvent):
    stream: str
    time: float
    data: bytes


class Metrics(RankEvent):
    points: list[Point]
    epochs: tuple[int | None, int] = (None, 0)  # as in the order, by what it has printed since


class Running(RankEvent):
    pid: int | None  # of the training process
    why_plain: str = ""  # if the standby turned it down


class EnteredPhase(RankEvent):
    phase: Phase


class Joined(RankEvent):
    """It is in the collective group."""


class MadeOptimizer(RankEvent):
    pass


class Imported(RankEvent):
    versions: dict[str, str]


class Planned(RankEvent):
    total_steps: int


class Digested(RankEvent):
    digest: str
    basis: str  # digests can be compared only where this is equal


class AtBarrier(RankEvent):
    is_main: bool  # if not, the rank's command may go on after this process


class Ended(RankEvent):
    code: int  # negative for a signal
    time: float
    error: ProgramError
    last_lines: Sequence[str] = ()
    oom: bool = False  # the kernel has killed something for memory meanwhile
    killed: bool = False  # by us
    awaited_standby: bool = False
    lingers: bool = False  # its training program has failed, and another `Ended` will follow
    device_error: str = ""  # the first in CANN's log


class Debugging(RankEvent):
    """What pdb has printed since its last command."""

    text: str
    waits: bool  # for the next; else the rank goes on


class CheckpointStaged(RankEvent):
    step: int
    folder: str
    files: list[FileEntry]
    origin: str | None = None  # of watched files: their folder within the working folder
    left_out: Sequence[str] = ()
    in_place: bool = False  # `folder` is the script's own, and the files have no hashes
    is_part: bool = False  # every rank writes one, whatever `checkpoints.ranks` says


class SavedByUs(RankEvent):
    """`checkpoints.every` or `job.steps` has taken on the script's training."""


class SaveProposed(RankEvent):
    step: int


class FoldersChanged(AttemptEvent):
    """A watched folder on this node has come to rest."""


class WatchEnded(RankEvent):
    matched: bool


class ImageStaged(RankEvent):
    step: int
    file: FileEntry


class ImageLost(RankEvent):
    step: int
    reason: str


class Remark(RankEvent):
    text: str
    is_warning: bool = False


class LineFailed(RankEvent):
    subject: str
    code: int


class LeftBehind(RankEvent):
    commands: list[str]  # that outlived the rank's own, and were killed


class StorageFailed(RankEvent):
    doing: str
    problem: Problem


class SupervisionFailed(RankEvent):
    text: str
    may_pass: bool


class ActorLost(Message):
    local_rank: int
    fell_silent: bool  # rather than died


class Diagnostic(Message):
    text: str  # for the diagnostic log


Event = RankEvent | FoldersChanged | ActorLost | Diagnostic


class News(Message):
    """All of a node's since the last poll. Events never wait behind output."""

    events: list[Event]
    output: list[Output]
    usage: dict[int, Usage]  # by rank
    is_busy: bool  # it has hashed files meanwhile
    is_drained: bool  # after `EndAttempt`: this is the last of that attempt
