"""What the state machine knows of one attempt."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ranklaunch.control.failures import Failure
from ranklaunch.control.hangs import HangWatch
from ranklaunch.control.known_errors import Blame
from ranklaunch.control.parts import Parts
from ranklaunch.control.replicas import ReplicaCheck
from ranklaunch.plan.placement import NodeName
from ranklaunch.text import rank_ranges


@dataclass
class AttemptState:
    number: int
    world_size: int = 0
    nodes: Sequence[NodeName] = ()  # by rank
    from_step: int | None = None
    hangs: HangWatch | None = None
    replicas: ReplicaCheck = field(default_factory=lambda: ReplicaCheck(0))
    failures: list[Failure] = field(default_factory=list)
    exited: set[int] = field(default_factory=set)
    finished: set[int] = field(default_factory=set)  # those whose work is done
    at_barrier: dict[int, bool] = field(default_factory=dict)
    left: set[int] = field(default_factory=set)  # main processes that are past the barrier, or have exited
    parts: Parts = field(default_factory=Parts)
    told: set[str] = field(default_factory=set)
    overdue: str = ""
    next_check: float = -math.inf
    stepped: bool = False
    got_further: bool = False
    released: bool = False
    stop_agreed: bool = False
    asked_to_stop: bool = False
    can_grow: bool = False  # so it stops at its next checkpoint

    @property
    def was_terminated(self) -> bool:
        return self.asked_to_stop and not self.stop_agreed

    @property
    def victims(self) -> set[int]:
        ranks = {failure.rank for failure in self.failures if failure.blame is Blame.VICTIM}
        return {rank for rank in range(self.world_size) if rank in ranks}

    def have_all_spoken(self) -> bool:
        """Every rank has failed, and one of itself. If all are victims, a lost node may be the cause."""
        has_cause = any(failure.blame is Blame.CAUSE for failure in self.failures)
        return has_cause and {failure.rank for failure in self.failures} >= {*range(self.world_size)}

    def waiting_in_vain(self) -> str:
        """Who timed out in a collective, if nobody has failed of itself and some rank is still there."""
        waited = {f.rank for f in self.failures if f.is_time_out and f.rank is not None}
        has_cause = any(failure.blame is not Blame.VICTIM for failure in self.failures)
        if not waited or has_cause or len(self.victims | self.exited) == self.world_size:
            return ""
        return f"rank {rank_ranges(waited)} timed out in a collective"
