"""One phase for the whole gang, from those of its ranks."""

from __future__ import annotations

_STAGES = ("starting", "connecting", "preparing", "training", "ending")
_PAUSES = ("validating", "saving")


class GangPhase:
    """For one attempt. The first rank to reach a stage takes the gang there, and it never goes back.

    Pauses are rank 0's. Ranks enter and leave them at slightly different times, so a phase that followed
    them all would flicker.
    """

    def __init__(self) -> None:
        self._stage = _STAGES[0]
        self._pause: str | None = None
        self._step = -1  # rank 0's

    @property
    def name(self) -> str:
        return self._pause if self._pause and self._stage != "ending" else self._stage

    def entered(self, rank: int, phase: str) -> None:
        if rank == 0:
            self._pause = phase if phase in _PAUSES else None
        if phase in _STAGES:
            self._reach(phase)

    def stepped(self, rank: int, step: int) -> None:
        """Metrics of the same step may be a validation's own, so only a new step ends a pause."""
        self._reach("training")
        if rank == 0 and step != self._step:
            self._step, self._pause = step, None

    def end(self) -> None:
        self._reach("ending")

    def _reach(self, stage: str) -> None:
        self._stage = max(self._stage, stage, key=_STAGES.index)
