"""Which failures are a node's fault, and which follow a rank wherever it runs."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ranklaunch.control.failures import Cause, Failure, signature
from ranklaunch.control.known_errors import Blame
from ranklaunch.plan.placement import NodeName

Pair = tuple[int, int]
FEWEST_FOR_PAIRS = 3  # of two nodes that fail together, either could be the one
_SLOW_FACTOR, _SLOW_SECONDS = 3, 0.01


@dataclass(frozen=True)
class Judgement:
    culprit: NodeName | None = None  # where the failure began, if that is one node
    reason: str = ""  # why to exclude that node; empty if there is none yet
    is_certain: bool = False
    cleared: tuple[NodeName, ...] = ()  # their failure has followed the ranks to another node
    is_unclear: bool = False  # a collective failed, and no rank is to blame


class NodeJudge:
    """It remembers the last failure that began on one node, and how often that has come since."""

    def __init__(self) -> None:
        self._last_culprit: NodeName | None = None
        self._symptom: tuple[int, str] | None = None  # the node's first rank, and the error
        self._accused: list[NodeName] = []  # for that symptom
        self._follows_the_ranks = False

    def judge(self, cause: Cause, nodes: Sequence[NodeName], got_further: bool) -> Judgement:
        """`nodes` are by rank."""
        failure = cause.failure
        is_unclear = failure.blame >= Blame.UNCLEAR or (failure.kind == "hang" and failure.rank is None)
        if is_unclear and not failure.is_nodes_fault:
            return Judgement(is_unclear=True)
        if (culprit := _culprit(cause, nodes)) is None:
            return Judgement()
        is_second, self._last_culprit = culprit == self._last_culprit, culprit
        anywhere = failure.message.replace(culprit.address, "").replace(f" {culprit.host} ", " ")
        symptom = nodes.index(culprit), signature(replace(failure, message=anywhere))
        # Cards do break in the same way, weeks apart.
        if symptom != self._symptom or (failure.is_nodes_fault and got_further):
            self._symptom, self._accused, self._follows_the_ranks = symptom, [], False
        if cleared := tuple(node for node in self._accused if node != culprit):
            self._accused, self._follows_the_ranks = [], True
        if self._follows_the_ranks or not (is_second or failure.is_nodes_fault):
            return Judgement(culprit, cleared=cleared)
        self._accused = [culprit]
        return Judgement(culprit, _reason(failure), failure.is_nodes_fault)


def _culprit(cause: Cause, nodes: Sequence[NodeName]) -> NodeName | None:
    failure = cause.failure
    if failure.rank is None or failure.kind == "nan" or not nodes:
        return failure.node if failure.node in nodes else None
    found = {nodes[rank] for rank in (failure.rank, *cause.same)}
    return found.pop() if len(found) == 1 else None


def _reason(failure: Failure) -> str:
    what = failure.message
    if failure.rank is not None and failure.kind != "node_lost":
        what = f"rank {failure.rank}: {what}"
    if not failure.is_nodes_fault:
        return f"it was the cause twice in a row ({what})"
    return f"{'a rule in retry.rules says so' if failure.is_ruled else 'a hardware error'} ({what})"


def rounds_of_pairs(count: int) -> list[list[Pair]]:
    """Each node meets both of its neighbours in a ring. With an odd count, one pair is left for a third."""
    ring = [(node, node + 1) for node in range(count - 1)]
    closing = [(0, count - 1)]
    return [ring[::2], ring[1::2], closing] if count % 2 else [ring[::2], ring[1::2] + closing]


def bad_among_pairs(seconds: Mapping[Pair, float | None]) -> dict[int, str]:
    """By node, what is wrong with it. None stands for an all-reduce that failed.

    A node is bad if it did well with no partner, while one of its partners did well with another.
    """
    usual = statistics.median_low([time for time in seconds.values() if time is not None] or [0])
    if len(seconds) <= 2 * FEWEST_FOR_PAIRS:  # one slow node may be in half of so few pairs
        usual = min((time for time in seconds.values() if time is not None), default=0)
    limit = max(usual * _SLOW_FACTOR, usual + _SLOW_SECONDS)
    good = {node for pair, time in seconds.items() if time is not None and time <= limit for node in pair}
    bad = {}
    for pair, time in seconds.items():
        if len(suspects := set(pair) - good) == 1:
            how = "failed" if time is None else f"took {time * 1000:,.0f} ms, not {usual * 1000:,.0f} ms,"
            bad[suspects.pop()] = f"an all-reduce {how} between it and a node that is well"
    return bad
