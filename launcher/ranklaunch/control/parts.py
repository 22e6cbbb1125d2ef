"""When the parts that the ranks have saved make a whole checkpoint."""

from __future__ import annotations


class Parts:
    """For one attempt."""

    def __init__(self) -> None:
        self.last_whole_step: int | None = None
        self._ranks: dict[int, set[int]] = {}  # by step
        self._last_saved: dict[int, int] = {}  # the step, by rank

    def completes(self, rank: int, step: int, needed: int) -> bool:
        """A rank may save a step again; its new part then joins the others' earlier ones."""
        self._ranks.setdefault(step, set()).add(rank)
        self._last_saved[rank] = step
        if len(self._ranks[step]) < needed and step != self.last_whole_step:
            return False
        del self._ranks[step]
        self.last_whole_step = step
        return True

    def incomplete(self) -> list[int]:
        return sorted(self._ranks)

    def left_behind(self, needed: int) -> list[int]:
        """Those that every rank has passed, and that so will never be whole."""
        if len(self._last_saved) != needed:
            return []
        passed = min(self._last_saved.values())
        return [step for step in self.incomplete() if step < passed]
