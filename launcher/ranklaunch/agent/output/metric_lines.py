"""Metrics and steps from the lines that unchanged scripts print."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ranklaunch.agent.output.formats import AT_THE_BAR, HELD_OUT, KEYWORDS, NAMED, NUMBER, respelt
from ranklaunch.agent.output.patterns import Patterns
from ranklaunch.agent.output.progress_bar import ProgressBar
from ranklaunch.agent.output.step_counter import StepCounter
from ranklaunch.agent.output.true_steps import TrueSteps
from ranklaunch.agent.output.unread import UnreadLosses

Point = tuple[int, dict[str, float]]

LONGEST_LINE = 10_000
MAX_NAMES = 5_000  # of a rank's metrics, since every one gets a row in the status and a chart
LONGEST_NAME = 250
# These patterns read lines whose white space has been squeezed, so none of them backtracks far.
_IS = r"(?:(?: ?[:=]| is\b) ?| (?=[-+]?\d+(?:\.\d|e[-+])|nan\b|inf\b))"  # after a blank, no mere count
_POSITION = r" ?[:=]? ?[\[(]? ?(\d{1,15})(?!\.?\d|e[-+]?\d)(?: ?/ ?(\d{1,15}))?"
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NOT_PROGRESS = re.compile(r"^\[(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\] [A-Z_]+\(|\bNamespace\(")
_ABOUT_THE_PAST = re.compile(
    r"\b(?:resum(?:e|ed|ing)|restor(?:ed|ing)|load(?:ed|ing)|best)(?::? [^ :=,|]{1,200}){0,4}:? \(?"
    r"(?:epoch|(?:global.)?step|iter)|\bbest (?:\w{1,20}[ _])?loss\b",
    re.I | re.A,
)
_EPOCH = re.compile(r"\bepoch" + _POSITION, re.I | re.A)
_GLOBAL_STEP = re.compile(r"\bglobal[_ ]step" + _POSITION, re.I | re.A)
_STEP = re.compile(r"(?<!per )\b(?:step|iter|iteration)" + _POSITION, re.I | re.A)
_BATCH = re.compile(r"(?<!per )\bbatch" + _POSITION, re.I | re.A)
_HELD_OUT_WORD = re.compile(rf"(?<![\w/.-]){HELD_OUT}(?![\w/.-]| loss)", re.I | re.A)  # not part of a path
_VALUE = re.compile(
    rf"\b(?:({HELD_OUT})[ _/-]|train(?:ing)?[ _/])?(\w*loss|loss_\w+|lr|learning[ _]rate"
    r"|(?:grad|gradient|global)[ _]norm|batch_cost|reader_cost|ips)"
    rf"{_IS}(?:loss:)?[\[(]? ?({NUMBER})",
    re.I | re.A,
)
_OVERFLOW = re.compile(r"\boverflow(?: cond)? ?[:=] ?true\b", re.I | re.A)
_QUALIFIER = re.compile(r"\b[a-z]\w*[ /]$", re.I | re.A)
_LOSS_SETTING = re.compile(r"^(?:lambda|weight|use)_|_(?:scale|weight|type|factor|coef)(?:_|$)", re.I | re.A)
_TIME = re.compile(rf"(step|one step cost|epoch)[ _]time(?:{_IS}| )({NUMBER}) ?(ms|s)\b", re.I | re.A)


class MetricLines:
    def __init__(
        self, patterns: Sequence[str], common_lines: bool, counter: StepCounter, is_restart: bool = False
    ) -> None:
        self.counter = counter
        self.hook = TrueSteps(counter, is_restart)
        self.is_told_steps = False  # by the script itself, which outranks the hook
        self._bar, self._unread = ProgressBar(), UnreadLosses()
        self._is_restart, self._had_steps = is_restart, counter.first_epoch is not None
        self._epochs: int | None = None
        self._total = 0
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

    @property
    def total(self) -> int:
        """The steps that the script plans, or 0."""
        return self.hook.total if self.hook.epoch_length else self._bar.total or self._total

    def follow(self, step: int) -> None:
        """Take a step that the script reported itself, for lines that name none."""
        self._step, self._has_steps, self.is_told_steps = step, True, True

    def admit(self, values: Mapping[str, float]) -> dict[str, float]:
        """The values whose names are within the limits. A name that passed once always does."""
        return {name: values[name] for name in values if name in self._names or self._add_name(name)}

    def take_notices(self) -> list[str]:
        """What the user should know about limits that were reached; each comes once."""
        new = [text for text, is_taken in self._notices.items() if not is_taken]
        self._notices.update(dict.fromkeys(new, True))
        return new

    def read(self, text: str) -> Iterator[Point]:
        has_bars = self._common_lines and ("\r" in text or "%|" in text)
        if not (self._patterns.in_use or has_bars or self._may_be_common(text)):
            if text:
                self._doubted = _Line()
                self._bar.saw_other_text()
            return
        raw_lines = text.splitlines()
        lines = [_COLOUR.sub("", line) for line in raw_lines] if "\x1b" in text else raw_lines
        lines = [line if len(line) <= LONGEST_LINE else self._cut(line) for line in lines]
        matches = self._patterns.search(lines)
        for index, line in enumerate(lines):
            is_bar = has_bars and self._bar.draws(raw_lines[index][:LONGEST_LINE])
            doubted, self._doubted = self._doubted, _Line()
            is_common = self._may_be_common(line)
            found = self._common(" ".join(line.split()), doubted) if is_common else _Line()
            if own := [groups[index] for groups in matches if index in groups]:
                self._add_own(own, found)
            if found.values:
                found.values = self.admit(found.values)
            if found.is_at_the_bar and found.position is None and not self.is_told_steps:
                self._bar.add(found.values)
                continue
            if line and not is_bar and "%|" not in line:
                self._bar.saw_other_text()
            if is_common or found.values:
                self._mind_the_loss(line, found)
            if found.epoch is not None:
                self._epoch, self._epochs = found.epoch, found.epochs or self._epochs
            if found.position is not None or found.values:
                step = self._step_of(found, self.hook.printed_at(raw_lines[index]))
                yield from () if step is None else [(step, found.values)]

    def settle(self, last: bool = False) -> Iterator[Point]:
        """After each round over both pipes: what needs the two together, and steps that no line has named."""
        for step, values in self._bar.placed(last):
            if step is not None and (step or not self._is_restart):  # a resumed bar begins at 0 too
                self._step, self._has_steps = step, True
                yield step, values
            elif "loss" in values and not self._has_steps:
                self._mind_the_loss(f"loss': {values['loss']}", _Line())
            elif self._has_steps or not self._is_restart:
                yield self._step, values
        if last:
            self.hook.expect_no_text()
        if not self.is_told_steps and (newest := self.hook.step or self._bar.step) > self._step:
            self._step, self._has_steps = newest, True
            yield newest, {}

    def _step_of(self, found: _Line, printed_at: int | None) -> int | None:
        """None if the line has no place, since a guess could erase an earlier attempt's curve."""
        step = found.position
        if step is not None and found.is_global:
            self._total = found.length or self._total
        elif step is not None:
            step = self.counter.logged(self._epoch, step, found.length)
            self._total = self.counter.total(self._epochs, found.length) if found.length else self._total
        if printed_at is not None and not self.is_told_steps:
            if step is None and found.epoch is not None:
                step = self.counter.logged(found.epoch, (printed_at - 1) % self.hook.epoch_length + 1)
            step = self.hook.place(printed_at, step, "loss" in found.values)
        elif step is None and not self._has_steps:
            if self._had_steps or (self._is_restart and found.is_score and not self._step):
                return None
            self._count(found)
            return self._step
        elif step is None:
            return self._step
        if step is not None:
            self._step, self._has_steps = step, True
        return step

    def _mind_the_loss(self, line: str, found: _Line) -> None:
        if self.is_told_steps or any("loss" in name.lower() for name in found.values):
            self._unread.forget()
        elif not found.is_aside and (notice := self._unread.notice(line)):
            self._notify(notice)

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
        return self._common_lines and any(map(text.lower().__contains__, KEYWORDS))

    def _common(self, line: str, doubted: _Line) -> _Line:
        if _NOT_PROGRESS.search(line):
            return _Line(is_aside=True)
        line, named = respelt(line), {}
        found = _Line(is_at_the_bar=AT_THE_BAR in line)
        if "«" in line:
            named = {name: float(number) for name, number in NAMED.findall(line)}
            line = NAMED.sub("", line)
        epoch = _EPOCH.search(line)
        step = _GLOBAL_STEP.search(line) or _STEP.search(line) or _BATCH.search(line)
        first = min((match.start() for match in (epoch, step) if match), default=len(line))
        if _ABOUT_THE_PAST.search(line, 0, first + len("global_step")):
            return _Line(is_aside=True)
        held_out = word.start() if (word := _HELD_OUT_WORD.search(line)) else len(line)
        if epoch and epoch.start() < held_out:
            found.epoch, found.epochs = int(epoch[1]), int(epoch[2] or 0) or None
        if step and step.start() < held_out:
            found.position, found.length = int(step[1]), int(step[2] or 0) or None
            found.is_global = step.re is _GLOBAL_STEP
        values = _values(line, held_out)
        losses = [name for name in values if "loss" in name.lower() and not _LOSS_SETTING.search(name)]
        if (losses and (epoch or step or self._is_lone_loss(line, losses[0], doubted))) or (named and step):
            found.values = values | ({"overflow": 1.0} if _OVERFLOW.search(line) else {})
        if held_out == len(line):
            found.values |= _times(line)
        elif not found.is_at_the_bar:
            named = {f"val/{name.removeprefix('val/')}": value for name, value in named.items()}
        found.values |= named
        found.is_score = found.epoch is None and bool(named) and all(name[:4] == "val/" for name in named)
        if found.is_at_the_bar or found.is_score:
            return found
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
        has_begun = has_begun or self.hook.epoch_length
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
        found.is_at_the_bar &= "loss" not in numbers or bool(self._bar.total)

    def _count(self, found: _Line) -> None:
        """Without steps in the log, the epoch or else the number of reports stands in."""
        if found.epoch is not None:
            self._step, self._counts_epochs = found.epoch, True
        elif not self._counts_epochs and (
            self._names_at_step & found.values.keys() or not (self._step or found.is_score)
        ):
            self._step += 1
            self._names_at_step.clear()
        self._names_at_step.update(found.values)


@dataclass
class _Line:
    epoch: int | None = None
    epochs: int | None = None
    position: int | None = None
    length: int | None = None
    is_global: bool = False
    is_at_the_bar: bool = False
    is_score: bool = False  # of a validation, and nothing else
    is_aside: bool = False  # whatever numbers it has, they are not progress
    values: dict[str, float] = field(default_factory=dict)

    def after(self, earlier: _Line) -> _Line:
        """With the epoch and position of the lines just before, where it names none."""
        source = earlier if self.position is None and self.epoch is None else self
        return replace(source, epoch=earlier.epoch if self.epoch is None else self.epoch, values=self.values)


def _values(line: str, held_out: int) -> dict[str, float]:
    matches = [(_name(match, match.start() > held_out), match) for match in _VALUE.finditer(line)]
    uses = Counter(name for name, _ in matches) if len(dict(matches)) < len(matches) else None
    values = {}
    for name, match in matches:
        # "actor/loss" and "critic/loss", or "D loss" and "G loss", must not share a curve.
        if (
            uses
            and uses[name] > 1
            and (word := _QUALIFIER.search(line, max(0, match.start() - 50), match.start()))
        ):
            folder = "val/" if name.startswith("val/") else ""
            name = folder + word[0].replace(" ", "_") + name.removeprefix(folder)
        values[name] = float(match[3])
    return values


def _name(match: re.Match[str], held_out: bool) -> str:
    name = match[2]
    if (lower := name.lower()) in ("loss", "lr"):
        name = lower
    elif "loss" not in lower:
        name = "lr" if lower.endswith("rate") else "grad_norm" if lower.endswith("norm") else name
    return f"val/{name}" if (held_out and name != "lr") or match[1] else name


def _times(line: str) -> dict[str, float]:
    return {
        "epoch_time_ms" if what.lower() == "epoch" else "step_time_ms": float(number)
        * (1000 if unit.lower() == "s" else 1)
        for what, number, unit in _TIME.findall(line)
    }


def _whole(number: float) -> int | None:
    return int(number) if 0 <= number < 1e15 else None
