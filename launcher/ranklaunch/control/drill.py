"""Judging a drill: a job's first steps, once undisturbed and once with a rank killed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

Sample = tuple[float, ...]  # a few of the weights
_STEPS_TO_COMPARE = 4  # after the kill, at the least
_LAST_SAMPLES = 3

_OURS = "checkpoints.every: auto does all of that for Model.train, and job.steps for a loop of your own."
ADVICE = {
    "": "After a fault the job goes on as if nothing had happened.",
    "only_the_log": "The weights go on exactly. Only the printed loss differs, as a running mean does.",
    "not_repeatable": (
        "The job is not repeatable even undisturbed, so no resuming can be exact. Seed the weights, the data "
        "and every random generator. MindSpore's nn.Dropout on CPU, and some of the cards' operators, never "
        "repeat."
    ),
    "no_checkpoint": (
        "Nothing is loaded, since no checkpoint had reached the launcher. Set checkpoints.every: auto for "
        "Model.train, use job.steps in a loop of your own, or name the script's files in checkpoints.watch. "
        "If the first save comes later, raise --steps."
    ),
    "nothing_loaded": (
        "Nothing is loaded: the job was handed a checkpoint, and began with new weights. Pass it on with "
        "resume_args, and let the script load it."
    ),
    "optimizer_state": (
        "The weights and the batch are right, but the next update is not, so the optimizer's state is "
        f"missing. Save and load its moments, its step and the learning rate's schedule. {_OURS}"
    ),
    "data_restarts": (
        "The weights are loaded, but the data restarts, or is drawn with other random numbers. Save the "
        f"place in the data and the random state, and go on from there. {_OURS}"
    ),
    "unknown": (
        "The weights are loaded, but the data's place or the optimizer's state is not. Print the loss at "
        "every step and in full, and the drill can tell which."
    ),
}


@dataclass
class Trace:
    """What one attempt has shown."""

    losses: dict[int, dict[tuple[str, int], float]] = field(default_factory=dict)  # by step, name and rank
    steps: list[int] = field(default_factory=list)  # rising
    samples: list[tuple[int | None, Sample]] = field(default_factory=list)  # each with the last step shown

    def sample_near(self, step: float) -> Sample | None:
        placed = [(abs(at - step), sample) for at, sample in self.samples if at is not None]
        return min(placed, key=lambda pair: pair[0])[1] if placed else None


@dataclass(frozen=True)
class Verdict:
    verdict: str
    reason: str = ""
    first_differing_step: int | None = None


def step_to_strike(first: int, last: int, saved_steps: Sequence[int]) -> int:
    """Soon after a save, and where the rest can be compared."""
    early_enough = [step for step in saved_steps if first <= step <= last - _STEPS_TO_COMPARE]
    late_enough = [step for step in early_enough if step >= first + (last - first) / 3]
    if not early_enough:
        return first + (last - first) * 2 // 3
    return (min(late_enough) if late_enough else max(early_enough)) + 2


def judge(plain: Trace, before: Trace, after: Trace, from_step: int | None) -> Verdict | None:
    """`before` and `after` are the struck run's attempts. None if they have shown nothing to compare."""
    first = after.steps[0]
    counts_again = first <= before.steps[0] and first < (from_step or math.inf)
    unloaded = "nothing_loaded" if from_step else "no_checkpoint"
    apart = _first_difference(plain.losses, before.losses)
    if apart is not None or _meet(plain, before) is False:
        if counts_again and not from_step:
            return Verdict("starts_over", unloaded)
        return Verdict("differs", "not_repeatable", apart)
    if _has_new_weights(before, after, from_step, counts_again):
        return Verdict("starts_over", unloaded, _first_difference(plain.losses, after.losses))
    differing, weights_agree = _first_difference(plain.losses, after.losses), _meet(plain, after)
    compared = sorted(plain.losses.keys() & after.losses.keys())
    if differing is None and weights_agree is not False and not counts_again:
        return Verdict("exact") if compared or weights_agree else None
    if weights_agree and not counts_again:
        return Verdict("exact", "only_the_log", differing)
    if counts_again:
        return Verdict("differs", "data_restarts", differing)
    shows_first_loss = bool(compared) and compared[0] == first and compared[1:2] in ([first + 1], [])
    if differing is None or not shows_first_loss:
        return Verdict("differs", "unknown", first if differing is None else differing)
    return Verdict("differs", "data_restarts" if differing == first else "optimizer_state", differing)


def _first_difference(
    these: Mapping[int, Mapping[tuple[str, int], float]], those: Mapping[int, Mapping[tuple[str, int], float]]
) -> int | None:
    for step in sorted(these.keys() & those.keys()):
        if any(repr(these[step][key]) != repr(those[step][key]) for key in these[step].keys() & those[step]):
            return step
    return None


def _meet(plain: Trace, other: Trace) -> bool | None:
    """Whether the one that ended first ended on weights that the other had too. None without samples."""
    these, those = ([repr(sample) for at, sample in one.samples if at is not None] for one in (plain, other))
    if len(these) < 2 or len(those) < 2:
        return None
    # Some may be missing, where a script prints by the clock.
    return any(
        {*own[-min(_LAST_SAMPLES, len(own) // 4 + 1) :]} & {*rest}
        for own, rest in ((these, those), (those, these))
    )


def _has_new_weights(before: Trace, after: Trace, from_step: int | None, counts_again: bool) -> bool:
    loaded = from_step or (before.steps[-1] if counts_again else after.steps[0])
    now, new, trained = after.sample_near(after.steps[0]), before.sample_near(0), before.sample_near(loaded)
    if now and new and trained and new != trained and len(now) == len(new) == len(trained):
        return math.dist(now, new) < math.dist(now, trained)
    first_losses = [one.losses[min(one.losses)] for one in (before, after) if one.losses]
    if len(first_losses) < 2:
        return counts_again and not from_step
    return first_losses[0] == first_losses[1] and (counts_again or len(before.losses) > 1)
