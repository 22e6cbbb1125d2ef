"""Metrics and steps from the lines that unchanged scripts print."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ranklaunch.agent.output.patterns import Patterns
from ranklaunch.agent.output.step_counter import StepCounter

Point = tuple[int, dict[str, float]]

LONGEST_LINE = 10_000
MAX_NAMES = 5_000  # of a rank's metrics, since every one gets a row in the status and a chart
LONGEST_NAME = 250
# These patterns read lines whose white space has been squeezed, so none of them backtracks far.
_NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan\b|inf(?:inity)?\b)"
_IS = r"(?: ?[:=]| is\b) ?"
_POSITION = r" ?[:=]? ?[\[(]? ?(\d{1,15})(?!\.?\d)(?: ?/ ?(\d{1,15}))?"
_HELD_OUT = r"(?:val|valid|validation|eval|evaluation|test)"
_KEYWORDS = ("loss", "step", "epoch")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NOT_PROGRESS = re.compile(r"^\[(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\] [A-Z_]+\(|\bNamespace\(")
_EPOCH = re.compile(r"\bepoch" + _POSITION, re.I | re.A)
_GLOBAL_STEP = re.compile(r"\bglobal[_ ]step" + _POSITION, re.I | re.A)
_STEP = re.compile(r"(?<!per )\b(?:step|iter|iteration)" + _POSITION, re.I | re.A)
_BATCH = re.compile(r"(?<!per )\bbatch" + _POSITION, re.I | re.A)
_HELD_OUT_WORD = re.compile(rf"(?<![\w/.-]){_HELD_OUT}(?![\w/.-]| loss)", re.I | re.A)  # not part of a path
_VALUE = re.compile(
    rf"\b(?:({_HELD_OUT})[ _/]|train(?:ing)?[ _/])?(\w*loss|loss_\w+|lr|batch_cost|reader_cost|ips)"
    rf"{_IS}(?:loss:)?[\[(]? ?({_NUMBER})",
    re.I | re.A,
)
_LOSS_SETTING = re.compile(r"^(?:lambda|weight|use)_|_(?:scale|weight|type|factor|coef)(?:_|$)", re.I | re.A)
_TIME = re.compile(rf"(per[ _]step|one step cost|epoch)[ _]time{_IS}({_NUMBER}) ?(ms|s)\b", re.I | re.A)


class MetricLines:
    def __init__(self, patterns: Sequence[str], common_lines: bool, counter: StepCounter) -> None:
        self.counter = counter
        self._notices: dict[str, bool] = {}  # whether each has been taken
        self._names: set[str] = set()
        self._patterns = Patterns(patterns, self._notify)
        self._common_lines = common_lines
        self._epoch: int | None = None
        self._step = 0
        self._has_steps = False
        self._counts_epochs = False
        self._names_at_step: set[str] = set()
        self._doubted = _Line()  # lone "epoch: 90" lines: settings, unless a loss follows at once

    def follow(self, step: int) -> None:
        """Take a step that the script reported itself, for lines that name none."""
        self._step, self._has_steps = step, True

    def admit(self, values: Mapping[str, float]) -> dict[str, float]:
        """The values whose names are within the limits. A name that passed once always does."""
        return {name: values[name] for name in values if name in self._names or self._add_name(name)}

    def take_notices(self) -> list[str]:
        """What the user should know about limits that were reached; each comes once."""
        new = [text for text, is_taken in self._notices.items() if not is_taken]
        self._notices.update(dict.fromkeys(new, True))
        return new

    def read(self, text: str) -> Iterator[Point]:
        if not self._patterns.in_use and not self._may_be_common(text):
            if text:
                self._doubted = _Line()
            return
        lines = _COLOUR.sub("", text).splitlines()
        lines = [line if len(line) <= LONGEST_LINE else self._cut(line) for line in lines]
        matches = self._patterns.search(lines)
        for index, line in enumerate(lines):
            doubted, self._doubted = self._doubted, _Line()
            found = self._common(" ".join(line.split()), doubted) if self._may_be_common(line) else _Line()
            self._add_own([groups[index] for groups in matches if index in groups], found)
            if found.values:
                found.values = self.admit(found.values)
            if found.epoch is not None:
                self._epoch = found.epoch
            if found.position is not None and found.is_global:
                self.follow(found.position)
            elif found.position is not None:
                self.follow(self.counter.logged(self._epoch, found.position, found.length))
            elif not found.values:
                continue
            elif not self._has_steps:
                self._count(found)
            yield self._step, found.values

    def _notify(self, text: str) -> None:
        self._notices.setdefault(text, False)

    def _add_name(self, name: str) -> bool:
        if len(name) > LONGEST_NAME:
            self._notify(f"a metric whose name has over {LONGEST_NAME} characters is not kept. Shorten it.")
        elif len(self._names) >= MAX_NAMES:
            self._notify(
                f"a rank has {MAX_NAMES:,} metric names, so further ones are not kept. "
                "Check whether a step or another changing value is part of the names."
            )
        else:
            self._names.add(name)
        return name in self._names

    def _cut(self, line: str) -> str:
        if self._patterns.in_use or self._may_be_common(line[LONGEST_LINE:]):
            self._notify(
                f"metrics are read from only the first {LONGEST_LINE:,} characters of a line; the log has "
                "all of it. If some are missing, print them on a line of their own."
            )
        return line[:LONGEST_LINE].rstrip("0123456789.eE+-")  # half a number is a wrong one

    def _may_be_common(self, text: str) -> bool:
        return self._common_lines and any(map(text.lower().__contains__, _KEYWORDS))

    def _common(self, line: str, doubted: _Line) -> _Line:
        if _NOT_PROGRESS.search(line):
            return _Line()
        epoch = _EPOCH.search(line)
        step = _GLOBAL_STEP.search(line) or _STEP.search(line) or _BATCH.search(line)
        held_out = word.start() if (word := _HELD_OUT_WORD.search(line)) else len(line)
        found = _Line()
        if epoch and epoch.start() < held_out:
            found.epoch = int(epoch[1])
        if step and step.start() < held_out:
            found.position, found.length = int(step[1]), int(step[2] or 0) or None
            found.is_global = step.re is _GLOBAL_STEP
        values = {_name(match, match.start() > held_out): float(match[3]) for match in _VALUE.finditer(line)}
        losses = [name for name in values if "loss" in name.lower() and not _LOSS_SETTING.search(name)]
        if losses and (epoch or step or self._is_lone_loss(line, losses[0], doubted)):
            found.values = values
        if held_out == len(line):
            found.values |= _times(line)
        if found.values:
            return found.after(doubted)
        rest = line.strip(" ]):=-*")
        is_heading = ":" not in rest and "=" not in rest
        if epoch and _EPOCH.fullmatch(rest):
            is_sure = epoch[2] or is_heading or int(epoch[1]) in (0, 1, (self._epoch or 0) + 1)
        elif step and step.re.fullmatch(rest):
            goes_on = self._has_steps or int(step[1]) <= 1 or (doubted.position or 1e15) < int(step[1])
            is_sure = step[2] or is_heading or (goes_on and step.re is not _BATCH)
        else:
            return _Line()
        if is_sure:
            return found.after(doubted)
        self._doubted = found.after(doubted)
        return _Line()

    def _is_lone_loss(self, line: str, name: str, doubted: _Line) -> bool:
        # Before training begins, "aux_loss: 0.4" is a line of an option dump.
        has_begun = self._step or self._has_steps or self._epoch is not None or doubted.position is not None
        return bool(_VALUE.fullmatch(line) and (has_begun or "_" not in name))

    def _add_own(self, matches: list[dict[str, str]], found: _Line) -> None:
        """What the user's patterns say wins."""
        numbers: dict[str, float] = {}
        for groups in matches:
            for name, text in groups.items():
                with contextlib.suppress(ValueError):
                    numbers[name.replace("__", "/")] = float(text.lstrip("[(").rstrip(",;.])%"))
        epoch, step = (_whole(numbers.pop(name, -1)) for name in ("epoch", "step"))
        if epoch is not None:
            found.epoch = epoch
        if step is not None and step != found.position:
            found.position, found.length, found.is_global = step, None, False
        found.values |= numbers

    def _count(self, found: _Line) -> None:
        """Without steps in the log, the epoch or else the number of reports stands in."""
        if found.epoch is not None:
            self._step, self._counts_epochs = found.epoch, True
        elif not self._counts_epochs and (not self._step or self._names_at_step & found.values.keys()):
            self._step += 1
            self._names_at_step.clear()
        self._names_at_step.update(found.values)


@dataclass
class _Line:
    epoch: int | None = None
    position: int | None = None
    length: int | None = None
    is_global: bool = False
    values: dict[str, float] = field(default_factory=dict)

    def after(self, earlier: _Line) -> _Line:
        """With the epoch and position of the lines just before, where it names none."""
        source = earlier if self.position is None and self.epoch is None else self
        return replace(source, epoch=earlier.epoch if self.epoch is None else self.epoch, values=self.values)


def _name(match: re.Match[str], held_out: bool) -> str:
    name = match[2].lower() if match[2].lower() in ("loss", "lr") else match[2]
    return f"val/{name}" if (held_out and name != "lr") or match[1] else name


def _times(line: str) -> dict[str, float]:
    return {
        "epoch_time_ms" if what.lower() == "epoch" else "step_time_ms": float(number)
        * (1000 if unit.lower() == "s" else 1)
        for what, number, unit in _TIME.findall(line)
    }


def _whole(number: float) -> int | None:
    return int(number) if 0 <= number < 1e15 else None
