"""Which step a saved file belongs to, from the steps that the ranks have shown and from its name."""

import re
from collections import deque

_MODEL_CHECKPOINT_NAME = re.compile(r".*-(\d+)_(\d+)(_breakpoint)?")
# Not the 50 of resnet50, nor either half of 0.74.
_COUNT = re.compile(
    r"(?:(step|iter|iteration|(?<![a-z])s)[_=-]?|epoch|ep|(?<![a-z\d.])e?)(\d{1,15})(?!\.?\d)", re.I
)


class StepTimes:
    def __init__(self, first_step: int = 0) -> None:
        self._steps: deque[tuple[float, int]] = deque(maxlen=10_000)  # when each was first shown
        self._first_step = first_step
        self._longest_gap = 1

    def note(self, step: int, when: float) -> None:
        last = self._steps[-1][1] if self._steps else None
        # A lower step is a lagging rank's, or after a pause the next program's.
        if last is None or step > last or (step < last and when > self._steps[-1][0] + 5):
            self._longest_gap = max(self._longest_gap, step - (self._first_step if last is None else last))
            self._steps.append((when, step))

    def at(self, when: float) -> int | None:
        return next((step for seen, step in reversed(list(self._steps)) if seen <= when), None)

    def has_moved_on_since(self, when: float) -> bool:
        return bool(self._steps) and self._steps[-1][0] > when + 0.05

    def of_file(self, stem: str, written: float, by_epoch: int | None) -> int | None:
        """A number in the name counts if it fits the log. `by_epoch` is that of an -EPOCH_STEP ending."""
        counts = _COUNT.findall(stem)
        named = [int(number) for word, number in counts if word] or [int(number) for _, number in counts]
        named = named if by_epoch is None else [by_epoch]
        earliest, latest = self.at(written - 0.1), self.at(written + 0.1)
        if latest is None:
            return named[0] if len(named) == 1 else None
        fitting = [step for step in named if (earliest or 0) <= step <= latest + self._longest_gap]
        return fitting[-1] if fitting else self.at(written + 0.01) or latest


def epoch_and_position(stem: str) -> tuple[int, int] | None:
    """As MindSpore's ModelCheckpoint ends its names."""
    match = _MODEL_CHECKPOINT_NAME.fullmatch(stem)
    return (int(match[1]), int(match[2])) if match else None
