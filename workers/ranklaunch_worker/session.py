"""What a rank tells the launcher, and hears from it. Without a launcher, little or nothing happens."""

from __future__ import annotations

import itertools
import os
import sys
from typing import Any, Callable

from ranklaunch_worker import protocol


class UsageError(Exception):
    """A mistake that no retry can mend. The rank exits 2 with the message and no traceback."""


_folder = os.environ.get(protocol.CHANNEL_VARIABLE)
channel = protocol.Channel(_folder) if _folder else None
_stop_calls = itertools.count(1)
_phase = "starting"
is_saved_by_us = False  # once `checkpoints.every` or `job.steps` has taken on this script's training
unfinished: str | None = None  # why the program must not count as having ended well
on_step: Callable[[], None] = lambda: None  # noqa: E731  (a drill replaces it)


def send(kind: str, **fields: Any) -> None:
    if channel is not None:
        channel.send(kind, **fields)


def report(step: int, **metrics: Any) -> None:
    """Record metrics at a step. This is also the proof that the rank makes progress."""
    global _phase
    values = {name: _as_number(name, value) for name, value in metrics.items()}
    _phase = "training"
    send("metrics", step=whole_step(step), values=values)
    on_step()


def should_stop() -> bool:
    """Call once a step on every rank. It turns True on all of them at the same call."""
    return channel is not None and channel.stops_at(next(_stop_calls))


def phase(name: str) -> str:
    """Say what the rank does now, and return the phase before. Saying it again is a sign of life."""
    global _phase
    previous, _phase = _phase, name
    send("phase", phase=name)
    return previous


def total_steps(steps: int) -> None:
    send("total_steps", steps=int(steps))


def note(text: str) -> None:
    """A remark for the user's console."""
    if channel is None:
        print(text, file=sys.stderr)
    send("note", text=text)


def warn(text: str) -> None:
    send("note", text=text, is_warning=True)


def saves_for_the_script() -> bool:
    """Whether the spec has `checkpoints.every`."""
    return os.environ.get(protocol.SAVE_EVERY_VARIABLE, protocol.NEVER) != protocol.NEVER


def keeps_checkpoints() -> bool:
    """Whether the files that this rank writes into a checkpoint are kept."""
    told = os.environ.get(protocol.KEEPS_CHECKPOINTS_VARIABLE)
    return told == "1" if told else os.environ.get("RANK_ID", "0") == "0"


def weights_digest(digest: str, step: int) -> None:
    """Hand in the digest of the trainable weights, to be compared with the other ranks' at that step."""
    send("digest", digest=digest, basis=f"step {step}")


def whole_step(step: Any) -> int:
    if int(step) != step or step < 0:
        raise ValueError(f"a step is a whole number from 0, not {step!r}")
    return int(step)


def _as_number(name: str, value: Any) -> float:
    try:
        return float(value.asnumpy().item() if hasattr(value, "asnumpy") else value)
    except (TypeError, ValueError):
        raise TypeError(f"the metric {name!r} must be one number, not {value!r}") from None
