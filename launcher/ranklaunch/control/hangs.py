"""Time limits for each phase of an attempt, and naming the rank that holds the others up."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ranklaunch.spec.model import Timeouts
from ranklaunch.wire.events import Phase

AUTO_START_SECONDS = 900.0
AUTO_STEP_FLOOR = 300.0
AUTO_STEP_FACTOR = 10
EXIT_SECONDS = 60.0
_INTERVALS_TO_LEARN_FROM = 3
_PAUSES_TRAINING = (Phase.VALIDATING, Phase.SAVING)
_FINISHED = (Phase.WAITING, Phase.EXITING, Phase.DONE)


@dataclass
class _Rank:
    sign: float  # when it last showed a step or a phase
    phase: Phase = Phase.STARTING
    step: int | None = None
    stepped_at: float = 0.0
    intervals: int = 0


class HangWatch:
    def __init__(
        self, timeouts: Timeouts, world_size: int, is_recipe: bool, expects_steps: bool, now: float
    ) -> None:
        self._timeouts, self._is_recipe, self._expects_steps = timeouts, is_recipe, expects_steps
        self._ranks = {rank: _Rank(now) for rank in range(world_size)}
        self._started = self._rested_since = now
        self._debugged: set[int] = set()
        self._time_to_first_step = 0.0
        self._longest_interval = 0.0
        self._last_pause_sign = self._last_output = -math.inf

    def stepped(self, rank: int, step: int, now: float) -> None:
        state = self._ranks[rank]
        if state.step is None:
            self._time_to_first_step = max(self._time_to_first_step, now - self._started)
        elif step != state.step:
            self._longest_interval = max(self._longest_interval, now - state.stepped_at)
            state.intervals += 1
        if step != state.step:
            state.step, state.stepped_at = step, now
        if state.phase not in _FINISHED:  # printed steps arrive a little late
            state.phase, state.sign = Phase.TRAINING, now

    def entered(self, rank: int, phase: Phase, now: float) -> None:
        state = self._ranks[rank]
        state.phase, state.sign = phase, now
        if phase in _PAUSES_TRAINING:
            self._last_pause_sign = now  # its peers wait for it, and rightly so

    def printed(self, now: float) -> None:
        self._last_output = now

    def in_debugger(self, rank: int, waits: bool, now: float) -> None:
        """The time until the last rank has left it does not count."""
        if waits:
            self._rested_since = self._rested_since if self._debugged else now
            self._debugged.add(rank)
            return
        is_last = self._debugged == {rank}
        self._debugged.discard(rank)
        if is_last:
            rested = now - self._rested_since
            self._started += rested
            for state in self._ranks.values():
                state.sign, state.stepped_at = now, min(now, state.stepped_at + rested)

    def overdue(self, now: float) -> str | None:
        """What the gang has failed to do in time, if anything."""
        if self._debugged:
            return None
        reporting = [state for state in self._ranks.values() if state.step is not None]
        # Often only rank 0 reports. It vouches for the silent ranks until it has finished.
        all_finished = all(state.phase in _FINISHED for state in reporting)
        vouched_until = max(state.sign for state in reporting) if reporting and all_finished else now
        for state in self._ranks.values():
            if state.phase in _FINISHED:
                continue
            if state.phase == Phase.CONTINUING and self._timeouts.step == "auto":
                if now - max(state.sign, self._last_output) > AUTO_START_SECONDS:
                    return f"no step and no output for {_seconds(AUTO_START_SECONDS)} (timeouts.step)"
            elif reporting:
                limit, since = self._step_limit(state), self._last_sign(state)
                if now - (max(since, vouched_until) if state.step is None else since) > limit:
                    return f"no step for {_seconds(limit)} (timeouts.step)"
            elif now - self._start_counts_from(state) > self._start_limit(state):
                what = "the ranks did not all connect" if state.phase == Phase.CONNECTING else "no first step"
                return f"{what} within {_seconds(self._start_limit(state))} (timeouts.start)"
        return None

    def slow_to_exit(self, now: float) -> list[int]:
        return [
            rank
            for rank, s in self._ranks.items()
            if s.phase == Phase.EXITING and now - s.sign > EXIT_SECONDS
        ]

    def odd_one_out(
        self, frames: Mapping[int, Sequence[str]], suspended: Sequence[int], gave_up: Collection[int] = ()
    ) -> tuple[int | None, str]:
        """The rank that the others wait for, with the evidence. None if all look alike.

        Those that `gave_up` waiting are not it.
        """
        live = {
            r: state for r, state in self._ranks.items() if state.phase != Phase.DONE and r not in gave_up
        }
        steps = {rank: state.step for rank, state in live.items() if state.step is not None}
        stacks = {rank: tuple(frames[rank]) for rank in live if frames.get(rank)}
        shared_by = Counter(stacks.values())
        commonest = max(shared_by.values(), default=0)
        furthest = max([*steps.values(), *(self._ranks[rank].step or 0 for rank in gave_up)], default=0)
        rare = [rank for rank in stacks if shared_by[stacks[rank]] < commonest]
        outside = [rank for rank, stack in stacks.items() if not _may_wait_for_peers(stack)]
        clues = (
            ([rank for rank in suspended if rank in live], "its process is suspended"),
            ([rank for rank in live if live[rank].phase == Phase.WAITING] if outside == [] and stacks else [],
             "it has finished, while the others expect more of it"),
            (outside if len(outside) < len(stacks) else [], "the others wait for it in a collective"),
            ([rank for rank in steps if steps[rank] < furthest], "it is behind the others"),
            (rare, "its stack differs from the others'"),
            (list(live) if len(live) == 1 else [], "it is the only one still running"),
        )  # fmt: skip
        for ranks, reason in clues:
            if ranks:
                return min(ranks, key=lambda rank: (steps.get(rank, 0), rank)), reason
        return None, "no rank stands out"

    def _last_sign(self, state: _Rank) -> float:
        # A script cannot say that it validates, but it usually prints while it does.
        counts_output = self._timeouts.step == "auto" and not self._is_recipe
        sign = max(state.sign, self._last_pause_sign)
        latest_excuse = sign + (AUTO_STEP_FACTOR - 1) * self._step_limit(state)  # a hung job may print too
        return max(sign, min(self._last_output, latest_excuse)) if counts_output else sign

    def _step_limit(self, state: _Rank) -> float:
        if self._timeouts.step != "auto":
            return self._timeouts.step
        longest, floor = self._longest_interval, AUTO_STEP_FLOOR
        if state.intervals < _INTERVALS_TO_LEARN_FROM:
            longest = max(longest, self._time_to_first_step)
        if state.intervals < _INTERVALS_TO_LEARN_FROM or state.phase in _PAUSES_TRAINING:
            floor = AUTO_START_SECONDS  # a second graph may be compiling
        return max(floor, AUTO_STEP_FACTOR * longest)

    def _start_counts_from(self, state: _Rank) -> float:
        if self._timeouts.start == "auto" and state.phase == Phase.CONNECTING:
            return max(state.sign, self._last_pause_sign)  # a script may prepare for long before init()
        return max(self._started, self._last_pause_sign)

    def _start_limit(self, state: _Rank) -> float:
        if self._timeouts.start != "auto":
            return self._timeouts.start
        return AUTO_START_SECONDS if self._expects_steps or state.phase == Phase.CONNECTING else math.inf


def _seconds(limit: float) -> str:
    return f"{limit:.0f} s" if limit >= 10 else f"{limit:g} s"


def _may_wait_for_peers(stack: Sequence[str]) -> bool:
    return any(
        package in stack[0] for package in ("/mindspore/", "/torch/", "/paddle/", "/ranklaunch_worker/")
    )
