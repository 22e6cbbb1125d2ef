"""One phase for the whole gang, from those of its ranks."""

from __future__ import annotations

from ranklaunch.wire.events import Phase

_STAGES = (Phase.STARTING, Phase.CONNECTING, Phase.PREPARING, Phase.TRAINING, Phase.ENDING)
_PAUSES = (Phase.VALIDATING, Phase.SAVING)


class GangPhase:
    """For one attempt. The first rank to reach a stage takes the gang there, and it never goes back.

    Pauses are rank 0's. Ranks enter and leave them at slightly different times, so a phase that followed
    them all would flicker.
    """

    def __init__(self) -> None:
        self._stage = _STAGES[0]
        self._pause: Phase | None = None
        self._step = -1  # rank 0's

    @property
    def name(self) -> Phase:
        return self._pause if self._pause and self._stage != Phase.ENDING else self._stage

    def entered(self, rank: int, phase: Phase) -> None:
        if rank == 0:
            self._pause = phase if phase in _PAUSES else None
        if phase in _STAGES:
            self._reach(phase)

    def stepped(self, rank: int, step: int) -> None:
        """Metrics of the same step may be a validation's own, so only a new step ends a pause."""
        self._reach(Phase.TRAINING)
        if rank == 0 and step != self._step:
            self._step, self._pause = step, None

    def end(self) -> None:
        self._reach(Phase.ENDING)

    def _reach(self, stage: Phase) -> None:
        self._stage = max(self._stage, stage, key=_STAGES.index)
