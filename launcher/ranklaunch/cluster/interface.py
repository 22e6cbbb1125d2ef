"""What the driver needs of a cluster. `ray_cluster` provides it, and so do the tests' simulations."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from ranklaunch.errors import LaunchError
from ranklaunch.plan.placement import Bundle, Offer
from ranklaunch.wire.messages import Request


@dataclass(frozen=True)
class Target:
    """Where to run. With neither an address nor hosts, on a private Ray on this machine."""

    address: str | None = None
    hosts: Sequence[str] = ()
    hosts_python: str | None = None
    srun_addresses: Mapping[str, str] | None = None  # in a Slurm allocation: the other hosts, reached by srun
    nodes_may_come: bool = False  # the cluster is still starting
    slots: Sequence[int] = ()  # of the hosts that state theirs
    runs_everywhere: bool = False  # the hosts' platform has started `launch` on each; this is the first

    @property
    def opening(self) -> str:
        if self.address:
            return f"joining the Ray cluster at {self.address}"
        return f"starting a private Ray on {', '.join(self.hosts) or 'this machine'}"


class RayLost(LaunchError):
    """One of Ray's own processes has died. The machines are well, so a new Ray may follow."""

    def __init__(self, message: str, may_restart: bool = True) -> None:
        super().__init__(message)
        self.may_restart = may_restart


class ActorNeverCame(LaunchError):
    pass


@dataclass(frozen=True)
class NodeActors:
    """A node's agent and its ranks' actors, once they have started."""

    offer: Offer
    is_local: bool  # the driver's own node
    send: Callable[[Request[Any]], Future[Any]]  # from any thread; the future fails only if the agent is gone
    kill: Callable[[], object]
    rank_pids: Sequence[int]
    assigned_cards: Mapping[str, list[str]] = field(default_factory=dict)  # by Ray's name for the resource


class Reservation(Protocol):
    async def is_placed(self, within: float) -> bool: ...

    async def start_actors(self, offers: Sequence[Offer]) -> list[NodeActors]: ...

    async def release(self) -> None: ...


class Cluster(ABC):
    is_open = False
    may_place_ranks_here = True
    fault: str | None = None  # how Ray itself has failed; only a new `open` mends that

    def __init__(self, target: Target) -> None:
        self.target = target
        self.users_environment = dict(os.environ)  # before we change it for Ray
        self.on_fault: Callable[[RayLost], None] = lambda error: None
        self.on_logs: Callable[[str, str], None] = lambda host, text: None
        self.suspects: set[str] = set()  # nodes that are offered only while they answer

    @abstractmethod
    async def offers(self, seek_lost_nodes: bool = False) -> list[Offer]:
        """The nodes that can take ranks, in the order in which the user has named them."""

    @abstractmethod
    async def reserve(self, bundles: Sequence[Bundle]) -> Reservation: ...

    async def open(self) -> list[str]:
        """Returns what the user should be warned of."""
        self.is_open = True
        return []

    async def close(self) -> None:
        self.is_open = False

    def renew_leases(self) -> None:  # noqa: B027
        """From any thread."""
