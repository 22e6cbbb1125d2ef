"""Metrics and steps from the lines that unchanged scripts print."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence

Point = tuple[int, dict[str, float]]

_LONGEST_LINE = 2000
_NUMBER = r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|\.\d+|nan\b|inf(?:inity)?\b)"
_IS = r"\s*(?:[:=]|\sis\b)\s*"
_POSITION = r"\s*[:=]?\s*[\[(]?\s*(\d{1,15})(?![\d.]\d)(?:\s*/\s*(\d{1,15}))?"
_HELD_OUT = r"\b(?:val|valid|validation|eval|test)"
_KEYWORDS = ("loss", "step", "epoch")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_FRAMEWORK_LINE = re.compile(r"\[(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\] [A-Z_]+\(")
_EPOCH = re.compile(r"\bepoch" + _POSITION, re.I)
_STEP = re.compile(r"(?<!per )\b(?:global_step|step|iter|iteration|batch)" + _POSITION, re.I)
_HELD_OUT_LINE = re.compile(_HELD_OUT + r"\b.*?\b(?:epoch|step|iter|batch)\b", re.I)
_VALUE = re.compile(
    rf"({_HELD_OUT}[ _/])?\b(\w*loss|loss_\w+|lr|batch_cost|reader_cost|ips)"
    rf"{_IS}(?:loss:)?[\[(]?\s*({_NUMBER})",
    re.I,
)
_TIME = re.compile(rf"(per step|one step cost|epoch) time{_IS}({_NUMBER})\s*(ms|s)\b", re.I)


class StepCounter:
    """Turns positions within epochs into steps that count on across them."""

    def __init__(self, first_epoch: int | None = None, epoch_length: int = 0) -> None:
        """What an earlier attempt learnt lets a script that resumes in epoch 3 count from there."""
        self.first_epoch = first_epoch
        self.epoch_length = epoch_length
        self._starts: dict[int, int] = {}
        self._epoch = 0
        self._position = 0

    def step(self, epoch: int | None, position: int, length: int | None = None) -> int:
        if epoch is None:
            restarted = position < self._position
            epoch = self._epoch + restarted if self._starts else self.first_epoch or 0
        if self.first_epoch is None:
            self.first_epoch = min(epoch, 1)
        if epoch not in self._starts:
            self._starts[epoch] = self._start_of(epoch, position, length)
            self._epoch = epoch
        start = self._starts[epoch]
        if epoch == self._epoch:
            self._position = position
        if start or epoch == self.first_epoch:  # else the script counts on by itself
            self.epoch_length = max(self.epoch_length, length or 0, position)
        return start + position

    def _start_of(self, epoch: int, position: int, length: int | None) -> int:
        epochs_before = max(0, epoch - (self.first_epoch or 0))
        known_length = length or self.epoch_length
        counts_on_by_itself = position > self.epoch_length > 0 and not self._starts.get(self._epoch)
        return 0 if counts_on_by_itself else epochs_before * known_length


class MetricLines:
    def __init__(self, patterns: Sequence[str], common_lines: bool, counter: StepCounter) -> None:
        self.counter = counter
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self._common_lines = common_lines
        self._epoch: int | None = None
        self._step = 0
        self._has_steps = False

    def follow(self, step: int) -> None:
        """Take a step that the script reported itself, for lines that name none."""
        self._step, self._has_steps = step, True

    def read(self, text: str) -> Iterator[Point]:
        if not self._patterns and not self._may_be_common(text):
            return
        for line in _COLOUR.sub("", text).splitlines():
            line = line[:_LONGEST_LINE]
            common = self._common(line) if self._may_be_common(line) else None
            own = self._own_patterns(line, has_step=common is not None)
            if common is not None or own is not None:
                yield self._step, (common or {}) | (own or {})

    def _may_be_common(self, text: str) -> bool:
        return self._common_lines and any(map(text.lower().__contains__, _KEYWORDS))

    def _common(self, line: str) -> dict[str, float] | None:
        if _FRAMEWORK_LINE.match(line):
            return None
        epoch, step = _EPOCH.search(line), _STEP.search(line)
        held_out = _HELD_OUT_LINE.search(line) is not None
        values = {_name(match, held_out): float(match[3]) for match in _VALUE.finditer(line)}
        has_loss = any("loss" in name.lower() and name != "loss_scale" for name in values)
        if not has_loss or not (epoch or step or _VALUE.fullmatch(line.strip())):
            values = {}
        if held_out:
            return values or None
        times = _times(line)
        if epoch and (values or _EPOCH.fullmatch(line.strip(" ]"))):
            self._epoch = int(epoch[1])
        if step and (values or times or _STEP.fullmatch(line.strip(" ]"))):
            self.follow(self.counter.step(self._epoch, int(step[1]), int(step[2]) if step[2] else None))
        elif not values and not times:
            return None
        elif not self._has_steps:
            self._count(int(epoch[1]) if epoch else None, advance="loss" in values or "one step" in line)
        return values | times

    def _own_patterns(self, line: str, has_step: bool) -> dict[str, float] | None:
        numbers: dict[str, float] = {}
        for pattern in self._patterns:
            for name, text in match.groupdict().items() if (match := pattern.search(line)) else ():
                with contextlib.suppress(ValueError, AttributeError):
                    numbers[name.replace("__", "/")] = float(text.strip(",;[]()%"))
        if not numbers:
            return None
        epoch, step = (_whole(numbers.pop(name, -1)) for name in ("epoch", "step"))
        if step is not None and not has_step:
            self.follow(self.counter.step(epoch, step))
        elif not self._has_steps and not has_step:
            self._count(epoch, advance=self._epoch is None)
        return numbers

    def _count(self, epoch: int | None, advance: bool) -> None:
        """Without steps in the log, the epoch or else the number of reports stands in."""
        self._step = self._step + advance if epoch is None else epoch


def _name(match: re.Match[str], held_out: bool) -> str:
    name = match[2].lower() if match[2].lower() in ("loss", "lr") else match[2]
    return f"val/{name}" if held_out or match[1] else name


def _times(line: str) -> dict[str, float]:
    return {
        "epoch_time_ms" if what.lower() == "epoch" else "step_time_ms": float(number)
        * (1000 if unit == "s" else 1)
        for what, number, unit in _TIME.findall(line)
    }


def _whole(number: float) -> int | None:
    return int(number) if 0 <= number < 1e15 else None
