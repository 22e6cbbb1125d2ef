"""What can be asked of an agent. The type in brackets is the reply's."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ranklaunch.files import FileEntry
from ranklaunch.wire.cards import Card
from ranklaunch.wire.events import News
from ranklaunch.wire.messages import Message, R, Request
from ranklaunch.wire.orders import OutputsOrder, ProcessOrder, StandbyOrder, WatchOrder
from ranklaunch.wire.saves import Save, SaveId


class NodeFacts(Message):
    host: str
    pid: int
    clock: float
    scratch: str
    free_bytes: int  # in the scratch folder
    lasting_folder: str  # a temporary folder that outlives the job
    cpus: list[int]
    confinement: list[object]
    environment: dict[str, str]


class Prepared(Message):
    env: dict[str, str]  # as `setup` left it; even after a failure, for the secrets that its output may show
    failed_lines: Sequence[str] = ()
    problem: str = ""  # empty if it ended well
    python: str = ""
    python_folder: str = ""


class Stack(NamedTuple):
    frames: Sequence[str] = ()  # the main thread's, innermost first
    suspended: bool = False


class Listing(NamedTuple):
    files: list[FileEntry]
    problems: list[str]  # what could not be read
    links: Sequence[str] = ()  # that lead elsewhere, and are not followed


class Poll(Request[News]):
    """Answered within a second, so it is also both ends' sign of life."""


class HoldLease(Request[None]):
    seconds: float  # without a request, after which the agent leaves, and so ends its ranks


class Prepare(Request[Prepared]):
    setup: str | None
    env: dict[str, str]
    workdir: str
    seconds: float
    python: str | None  # the spec's
    launchers_python: str


class RunCommand(Request[str]):
    argv: list[str]
    env: dict[str, str]
    seconds: float


class EndCommands(Request[None]):
    """Those of `RunCommand` that still run."""


class Start(Request[None]):
    processes: Sequence[ProcessOrder]
    outputs: Mapping[int, OutputsOrder]  # by rank
    rescue_folder: str
    gather_seconds: float  # for which steps and output may wait, to travel together
    device: str
    cards: Mapping[int, int]  # by rank, the physical id


class StartProcess(Request[None]):
    order: ProcessOrder  # from the agent to one supervisor


class Close(Request[None]):
    pass


class RankRequest(Request[R]):
    """The agent passes it to each rank's supervisor, and joins their replies."""


class Hold(RankRequest[int]):
    """The most calls of `should_stop` that a rank has made. None passes a further one until `StopAt`."""


class StopAt(RankRequest[None]):
    call: int
    with_sigterm: bool


class SaveAt(RankRequest[None]):
    step: int
    in_run_folder: bool


class Release(RankRequest[None]):
    ranks: Collection[int]  # from the exit barrier


class DebugLine(RankRequest[None]):
    rank: int
    line: str


class HoldOutput(RankRequest[None]):
    is_held: bool  # a rank that prints then waits, as on a slow terminal


class TakeStacks(RankRequest[dict[int, Stack]]):
    pass


class EndAttempt(RankRequest[None]):
    """Kill what still runs."""


class ForgetAttempt(RankRequest[None]):
    pass


class HostRequest(Request[R]):
    """It may block, so it is served in a thread."""


class Describe(HostRequest[NodeFacts]):
    pass


class SurveyCards(HostRequest[list[Card]]):
    device: str
    env: Mapping[str, str]


class FindCardAddresses(HostRequest[dict[int, str]]):
    hccn_conf: str
    physical_ids: list[int]
    env: Mapping[str, str]


class ClaimCards(HostRequest[dict[str, str]]):
    device: str
    ids: Sequence[str]  # all or none; the reply says who holds which


class ClaimPorts(HostRequest[bool]):
    ports: Sequence[int]


class EnsureStandby(HostRequest[tuple[str | None, str]]):
    order: StandbyOrder | None  # the reply is its address, or else why there is none


class OpenInput(HostRequest[tuple[str, bool]]):
    key: str  # the reply is its folder in the cache, and whether that is already there
    env: Mapping[str, str]


class WriteInput(HostRequest[None]):
    pieces: Sequence[tuple[str, int, bytes]]  # name, offset and data; none completes it


class ListOutputs(HostRequest[Listing]):
    rank: int
    room: float  # a larger file gets no hash


class RescueTheRest(HostRequest[bool]):
    """The reply says whether anything is in the rescue folder."""

    collected: Mapping[int, Collection[str] | None]  # by rank; None stands for all


class KeepCheckpoint(HostRequest[None]):
    folder: str  # of one that the driver could not store
    rank: int
    step: int


class ListSaves(HostRequest[set[int]]):
    ranks: Sequence[int]  # the reply is the steps that they all have on the node


class KeepOnlySave(HostRequest[None]):
    ranks: Sequence[int]
    step: int | None


class DescribeFolder(HostRequest[list[FileEntry]]):
    folder: str


class WatchFolders(HostRequest[None]):
    order: WatchOrder


class LookAtFolders(HostRequest[dict[SaveId, Save]]):
    pass


class OfferSave(HostRequest[list[FileEntry]]):
    save: SaveId
    names: Sequence[str]


class MoveAside(HostRequest[str]):
    folder: str
    names: Sequence[str]  # within it; the reply says where they are now
    attempt: int


class MakeRoom(HostRequest[list[str]]):
    home: str
    wanted: Mapping[str, tuple[int, str]]  # each file's size and hash; the reply names those that are missing
    attempt: int


class Read(HostRequest[bytes]):
    path: str
    offset: int
    size: int


class ReadWhole(HostRequest[list[bytes]]):
    files: Sequence[tuple[str, int]]  # small ones, each with its size


class Write(HostRequest[None]):
    path: str
    offset: int
    data: bytes


class Unpack(HostRequest[None]):
    archive: str
    folder: str


class Remove(HostRequest[None]):
    paths: Sequence[str]


class FirstExisting(HostRequest[str | None]):
    paths: Sequence[str]


class ListRescued(HostRequest[dict[int, Listing]]):
    scratch: str
    folder: str
    room: float


class RemoveRescued(HostRequest[None]):
    folder: str
