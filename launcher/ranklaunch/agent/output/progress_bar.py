"""The steps of Hugging Face's `Trainer`, which are in tqdm's bar and not in the dicts that it prints.

Evaluation and other loops draw bars that look the same, so one counts only once a dict was printed at it.
To print, tqdm blanks the bar, writes the text to stdout and draws the bar again. Only that drawing is
sure to be up to date, and it comes through another pipe than the text.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

# Without a description, and without the cursor's way back up that follows an inner bar.
_BAR = re.compile(r" {0,2}\d{1,3}%\|[^|]*\| *(\d{1,15})/(\d{1,15}) \[[^\]]*(?:it/s|s/it)\] *")
_MOST_WAITING = 10_000

Values = dict[str, float]


class _Drawing(NamedTuple):
    done: int
    total: int


class ProgressBar:
    def __init__(self) -> None:
        self._newest: _Drawing | None = None
        self._training: _Drawing | None = None
        self._steps_before = 0  # of earlier training bars
        self._is_blank = self._has_other_text = False
        self._redrawn: deque[_Drawing] = deque(maxlen=_MOST_WAITING)
        self._left_over = 0  # how many of those the last round did not use
        self._waiting: deque[tuple[Values, _Drawing | None]] = deque(maxlen=_MOST_WAITING)

    @property
    def step(self) -> int:
        return self._steps_before + self._training.done if self._training else 0

    @property
    def total(self) -> int:
        return self._steps_before + self._training.total if self._training else 0

    def draws(self, line: str) -> bool:
        """Whether the line is part of a bar."""
        if "%|" in line and (match := _BAR.fullmatch(line)):
            drawing = self._newest = _Drawing(int(match[1]), int(match[2]))
            if self._is_blank:
                self._is_blank = False
                self._redrawn.append(drawing)
            if self._training and self._training.total == drawing.total:
                self._training = max(self._training, drawing)
            return True
        if len(line) > 20 and line.isspace():
            self._is_blank = self._newest is not None
            return True
        return False

    def saw_other_text(self) -> None:
        self._has_other_text = True

    def add(self, values: Values) -> None:
        self._waiting.append((values, self._newest))

    def placed(self, last: bool) -> Iterator[tuple[int | None, Values]]:
        """The dicts with their steps, if they have any. For the end of each round over both pipes."""
        if self._has_other_text:  # `tqdm.write` is not only for dicts
            while len(self._redrawn) > len(self._waiting):
                self._redrawn.popleft()
        while self._waiting and (self._redrawn or not self._is_blank or last):
            values, before = self._waiting.popleft()
            if self._redrawn:
                self._left_over -= 1
                yield self._step_of(self._redrawn.popleft()), values
            elif before and "loss" in values and (before.done < before.total or before == self._training):
                yield self._step_of(before), values
            else:
                yield None, values
        for _ in range(min(self._left_over, len(self._redrawn))):  # their text would be here by now
            self._redrawn.popleft()
        self._left_over, self._has_other_text = len(self._redrawn), False

    def _step_of(self, drawing: _Drawing) -> int:
        known, newest = self._training, self._newest or drawing
        is_reset = known and newest.total == known.total and max(newest, drawing) < known
        if not known or drawing.total != known.total or is_reset:
            self._steps_before = self.step
            self._training = max(newest, drawing) if newest.total == drawing.total else drawing
        return self._steps_before + drawing.done
