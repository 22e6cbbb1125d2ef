"""Where a run's time went."""

from __future__ import annotations

from collections.abc import Mapping

_USES = ("useful", "startup", "repeated", "recovery", "shutdown")


def seconds_spent(summary: Mapping[str, float]) -> float:
    return sum(summary.get(f"{use}_seconds", 0.0) for use in _USES)


class Goodput:
    """The time up to each new step goes to one use. A step is useful only the first time it is made."""

    def __init__(self, earlier: Mapping[str, float], furthest_step: int, now: float) -> None:
        self.furthest_step = furthest_step
        self._seconds = {use: earlier.get(f"{use}_seconds", 0.0) for use in _USES}
        self._mark = now
        self._step: int | None = None
        self._waiting_for = "recovery" if earlier else "startup"

    def begin(self, now: float) -> None:
        self._mark = now

    def stepped(self, step: int, now: float) -> None:
        if self._step is None:
            self._spend(self._waiting_for, now)
        elif step > self._step:
            repeated_share = max(0, min(step, self.furthest_step) - self._step) / (step - self._step)
            self._spend("repeated", self._mark + (now - self._mark) * repeated_share)
            self._spend("useful", now)
        self._step = max(step, self._step or 0)
        self.furthest_step = max(step, self.furthest_step)

    def restarting(self) -> None:
        self._step, self._waiting_for = None, "recovery"

    def finish(self, now: float) -> None:
        self._spend(self._waiting_for if self._step is None else "shutdown", now)

    def summary(self) -> dict[str, float]:
        total = sum(self._seconds.values())
        shares = {f"{use}_seconds": round(seconds, 3) for use, seconds in self._seconds.items()}
        return shares | {"fraction": round(self._seconds["useful"] / total, 4) if total else 0.0}

    def _spend(self, use: str, until: float) -> None:
        self._seconds[use] += max(0.0, until - self._mark)
        self._mark = max(until, self._mark)
