"""The steps of `Model.train` or `job.steps`, as the rank tells them, and at which each line was printed."""

import zlib
from collections.abc import Mapping
from typing import Any

from ranklaunch.agent.output.step_counter import StepCounter

_MOST_LINES = 10_000
_SILENT_SECONDS = 60


class TrueSteps:
    def __init__(self, counter: StepCounter, is_restart: bool) -> None:
        self.epoch_length = 0  # until the hook has spoken
        self._counter = counter
        self._step = self._total = 0
        self._lines: dict[int, list[int]] = {}  # the steps, by the text's checksum
        # A script that resumes by itself trains from 0 again, and only its text says how far it had got.
        self._steps_before: int | None = None
        self._may_resume, self._had_epochs = is_restart, counter.first_epoch is not None
        self._first_step_at: float | None = None

    @property
    def step(self) -> int:
        """0 while it is in doubt."""
        return 0 if self._may_resume or not self._step else self._step + (self._steps_before or 0)

    @property
    def total(self) -> int:
        return 0 if self._may_resume else self._total + (self._steps_before or 0)

    def hear(self, message: Mapping[str, Any]) -> None:
        if "line" in message:
            self._lines.setdefault(message["line"], []).append(message["step"])
            if len(self._lines) > _MOST_LINES:
                del self._lines[next(iter(self._lines))]
        elif "total" in message:
            if message["step"] and not self.epoch_length:  # Model.train was told where it goes on
                self._may_resume = False
            if message.get("is_certain"):  # the resuming is ours
                self._steps_before, self._may_resume = 0, False
            self._total = message["total"]
            self.epoch_length = self._counter.epoch_length = message["epoch_length"]
        else:
            self._step, self._first_step_at = message["step"], self._first_step_at or message["time"]
            if message["time"] - self._first_step_at > _SILENT_SECONDS:
                self.expect_no_text()

    def expect_no_text(self) -> None:
        self._may_resume &= self._had_epochs

    def printed_at(self, line: str) -> int | None:
        """By the hook's own count."""
        if not self._lines or not (
            steps := self._lines.get(key := zlib.crc32(line.encode(errors="replace")))
        ):
            return None
        if len(steps) == 1:
            del self._lines[key]
        return steps.pop(0)

    def place(self, printed_at: int, claimed: int | None, has_loss: bool) -> int | None:
        """The step of a line whose text says `claimed`. None while that is in doubt."""
        if claimed is not None and self._steps_before is None:
            self._steps_before, self._may_resume = max(0, claimed - printed_at), False
        elif has_loss:
            self.expect_no_text()
        self._counter.epoch_length = self.epoch_length  # checkpoints' names count by it, whatever is printed
        return None if self._may_resume else printed_at + (self._steps_before or 0)
