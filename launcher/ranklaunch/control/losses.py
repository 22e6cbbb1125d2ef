"""What the ranks' losses say about a run's health: that they are not finite, or do not repeat."""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypedDict, cast

_REMEMBERED_LOSSES = 100_000  # over all ranks
_FEWEST_FOR_A_RANK = 20
_STEPS_THAT_PROVE = 3  # that a job repeats exactly
_OVERFLOW_STEPS = 30  # in a row, which loss scaling may excuse
_ABOUT_A_NAN = re.compile(r"\bnan\b|not finite|non-?finite|invalid loss", re.I)
_NOISE = 1e-3  # of a loss, from operators that are not deterministic


class NonFinite(TypedDict):
    step: int  # the first
    rank: int
    host: str
    name: str
    last_finite_step: int
    is_certain: bool  # to be no overflow


@functools.lru_cache(maxsize=4096)
def is_training_loss(name: str) -> bool:
    return "loss" in name.lower() and not name.startswith("val/") and name != "loss_scale"


def training_losses(values: Mapping[str, float]) -> dict[str, float]:
    return {name: values[name] for name in values if is_training_loss(name)}


class NanWatch:
    """After an overflow under loss scaling the loss is finite again, and the matter is closed."""

    def __init__(self, since: NonFinite | None, ends_attempts: bool, has_losses: bool = False) -> None:
        self._has_losses = has_losses
        self.since, self._ends_attempts = since, ends_attempts
        self.finite_step = math.inf  # the last with a finite loss; so the weights from before it are sound
        self.is_alarmed = False  # `since` must end this attempt
        self._is_inherited = False  # `since` is all from earlier attempts
        self._replayed: NonFinite | None = None
        self._is_scaled, self._first_step = False, 0
        self._hosts: Sequence[str] = ()
        self._last_finite: dict[tuple[int, str], int] = {}  # by rank and name

    @property
    def first_bad_step(self) -> float:
        """Checkpoints from this step on are of no use."""
        return self._acted_on["step"] if self._acted_on else math.inf

    def first_to_avoid(self, stored: Sequence[int]) -> float:
        """For the next attempt. A step's loss comes from the weights before it, so those after the last
        finite one may be bad already; they serve only if there are no earlier ones."""
        doubtful = self._acted_on["last_finite_step"] if self._acted_on else math.inf
        return doubtful if any(step < doubtful for step in stored) else self.first_bad_step

    def begin_attempt(self, hosts: Sequence[str], from_step: int) -> None:
        """`hosts` are by rank."""
        self._replayed = self.since if self.is_alarmed else self._replayed
        self._hosts, self.is_alarmed, self._is_inherited = hosts, False, True
        self._first_step, self.finite_step = from_step + 1, min(self.finite_step, from_step + 1)

    def observe(self, rank: int, step: int, values: Mapping[str, float]) -> str | None:
        """A warning, once a replay has passed the step."""
        self._is_scaled |= "overflow" in values or values.get("loss_scale", 1) != 1
        for name, loss in training_losses(values).items():
            self._has_losses = True
            if math.isfinite(loss):
                self._last_finite[rank, name] = self.finite_step = step
                self.since = None if self._is_over(rank, name, step) else self.since
                continue
            if self.since is None or step < self.since["step"]:
                last = min(self._last_finite.get((rank, name), self._first_step), step - 1)
                where = {"step": step, "rank": rank, "host": self._hosts[rank], "name": name}
                self.since = cast(NonFinite, where | {"last_finite_step": last, "is_certain": False})
            self._is_inherited = False
            if not self._is_scaled or step - self.since["step"] >= _OVERFLOW_STEPS:
                self.since["is_certain"], self.is_alarmed = True, self._ends_attempts
        if self.since or not (passed := self._replayed):
            return None
        self._replayed = None
        return (
            f"the replay has passed step {passed['step']} with a finite loss, so the NaN was not the "
            f"training's own. Rank {passed['rank']} on {passed['host']} showed it first: check its hardware."
        )

    def hear_error(self, message: str) -> None:
        """A trainer may give up on a NaN before it has outlasted an overflow."""
        if self.since and not self._is_inherited and _ABOUT_A_NAN.search(message):
            self.since["is_certain"], self.is_alarmed = True, self._ends_attempts

    def steps_to_keep(self, stored: Sequence[int], is_training: bool) -> set[int]:
        """The newest from before a NaN, and the newest whose weights have since given a finite loss."""
        ends: list[float] = [self.since["step"], self.since["last_finite_step"]] if self.since else []
        if not ends and is_training and self._has_losses:  # the next may be NaN
            ends = [self.finite_step]
        return {max(earlier) for end in ends if (earlier := [step for step in stored if step < end])}

    @property
    def _acted_on(self) -> NonFinite | None:
        return self.since if self.since and self.since["is_certain"] and self._ends_attempts else None

    def _is_over(self, rank: int, name: str, step: int) -> bool:
        """Judged by a finite loss."""
        if not (since := self.since) or self.is_alarmed or step < since["step"]:
            return False
        is_gone = since["rank"] >= len(self._hosts) or step > since["step"] + _OVERFLOW_STEPS  # or its name
        return (rank, name) == (since["rank"], since["name"]) or (self._is_inherited and is_gone)


class ReplayAudit:
    """Compares the steps that a restart repeats with their first time."""

    def __init__(self) -> None:
        self._first: defaultdict[int, dict[int, Mapping[str, float]]] = defaultdict(dict)  # by rank and step
        self._repeated: dict[
            int, dict[int, Mapping[str, float]]
        ] = {}  # the last attempt's, after the checkpoint
        self._ranks = self._from_step = 0
        self._equal_steps: set[int] = set()
        self._has_differed = self._repeats_exactly = self._has_warned = False

    def begin_attempt(self, world_size: int, from_step: int) -> None:
        self._repeats_exactly |= len(self._equal_steps) >= _STEPS_THAT_PROVE and not self._has_differed
        is_comparable = world_size == self._ranks and from_step > 0
        self._repeated = {
            rank: {step: losses for step, losses in own.items() if step > from_step}
            for rank, own in (self._first.items() if is_comparable else ())
        }
        self._first.clear()
        self._ranks, self._from_step, self._equal_steps, self._has_differed = (
            world_size,
            from_step,
            set(),
            False,
        )

    def observe(self, rank: int, step: int, losses: Mapping[str, float]) -> str | None:
        """A warning, once in a run."""
        own = self._first[rank]
        own[step] = {**own.get(step, {}), **losses}
        if len(own) > max(_FEWEST_FOR_A_RANK, _REMEMBERED_LOSSES // max(1, self._ranks)):
            del own[next(iter(own))]
        earlier = self._repeated.get(rank, {}).get(step, {})
        for name in earlier.keys() & losses.keys():
            if not math.isfinite(earlier[name] + losses[name]):
                continue  # NanWatch tells of that
            if repr(earlier[name]) == repr(losses[name]):
                self._equal_steps.add(step)
                continue
            self._has_differed = True
            if not self._has_warned and (meaning := self._meaning(step, earlier[name], losses[name])):
                self._has_warned = True
                values = f"{name} {losses[name]}, not {earlier[name]}"
                return f"rank {rank} has repeated step {step} with {values}. {meaning}"
        return None

    def _meaning(self, step: int, earlier: float, now: float) -> str | None:
        if self._repeats_exactly:
            return (
                "This job had repeated its steps exactly, so that suggests silent corruption in one of the "
                "two attempts. Check the cards and the memory."
            )
        if step == self._from_step + 1 and not math.isclose(earlier, now, rel_tol=_NOISE):
            return (
                "It is the first after the checkpoint, so that suggests an incomplete resume, or randomness "
                "without a seed. `launch drill` can tell which."
            )
        return None
