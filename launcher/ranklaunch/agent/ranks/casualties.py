"""Whether a rank's training program has died behind a shell that does not say so.

A command may run several programs, and only the one that trains decides the rank's fate. Each Python program
tells of its beginning and its end through the start-up hook. Of other programs, only the shell tells.
docs/reference/scripts.md states the rules.
"""

import math
import os
import re
import signal
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto

from ranklaunch.agent.ranks.shell import FailedLine
from ranklaunch.wire.events import ProgramError

_LATE_SECONDS = 0.5  # for a program's last steps to come through a pipe, or its code from the shell
_TIMED_OUT = 124  # the exit code of `timeout`
_TRAINING = r"(run_)?(pre_?)?(train|fine_?tune)"
_TRAINING_NAME = rf"{_TRAINING}(_\w+|\d*)"
_RUNS_TRAINING = re.compile(rf"(^|(python[\d.]*|\bbash|\bsh)( -\S+)* )(\S*/)?{_TRAINING_NAME}\.(py|sh)\b")
_CRASHES = (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


class _Handling(Enum):
    """What the script does about a program's failure."""

    TESTED = auto()  # as with `||` or `if`
    IGNORED = auto()
    UNKNOWN = auto()  # as in another script, whose lines we do not see


@dataclass
class Program:
    pid: int
    arguments: list[str]  # Python's
    setting: int  # a hash of its folder and environment
    is_traced: bool  # the shell that reports failed lines has started it
    reads_a_pipe: bool
    in_background: bool
    has_time_limit: bool  # under `timeout`
    trains: bool = False
    may_train: bool = False  # it or a program beside it printed steps
    joined: bool = False
    ended_at: float = math.inf
    error: ProgramError | None = None
    line: FailedLine | None = None

    @property
    def script(self) -> str:
        """`-c` for code that is given inline."""
        pairs = zip(["", *self.arguments], self.arguments, strict=False)
        words = (word for before, word in pairs if before not in ("-W", "-X"))
        return next((word for word in words if word == "-c" or not word.startswith("-")), "-c")

    @property
    def vanished(self) -> bool:
        return bool(self.error and self.error.get("vanished"))

    def is_named(self, pattern: str = _TRAINING_NAME) -> bool:
        name = os.path.basename(self.script).removesuffix(".py").rpartition(".")[2]
        return bool(re.fullmatch(pattern, name))


class Casualties:
    def __init__(self, script: str) -> None:
        """`script` is the text that the reporting shell runs, if there is one."""
        self.running: dict[int, Program] = {}
        self._reads_codes = "$?" in script
        self._tests_failures = self._reads_codes or bool(re.search(r"\|\||\b(if|until|while)\b", script))
        self._dead: list[Program] = []
        self._scripts: set[str] = set()
        self._last_script: Program | None = None
        self._last_to_end: Program | None = None
        self._has_named_program = self._program_has_trained = False
        self._stray_step_at = -math.inf  # when a step was last printed that no Python program can claim
        self._crashed_line: ProgramError | None = None
        self._training_line: ProgramError | None = None
        self._untold: deque[tuple[float, FailedLine]] = deque(maxlen=100)

    # What happens

    def began(self, program: Program) -> None:
        self.running[program.pid] = program
        self._has_named_program = self._has_named_program or program.is_named()
        if program.script != "-c" and not (program.reads_a_pipe and self._scripts):
            self._scripts.add(program.script)
            self._last_script = program

    def trains(self, pid: int, joined: bool = False) -> None:
        if program := self.running.get(pid):
            program.trains = self._program_has_trained = True
            program.joined = program.joined or joined

    def printed_a_step(self, now: float) -> None:
        def likelihood(program: Program) -> tuple[bool, ...]:
            return program.trains, program.is_named(), not program.reads_a_pipe, not program.in_background

        late = self._last_to_end
        suspects = [*self.running.values(), *([late] if late and now - late.ended_at < _LATE_SECONDS else [])]
        if not suspects:
            self._stray_step_at = now
            return
        likeliest = [one for one in suspects if likelihood(one) == max(map(likelihood, suspects))]
        likeliest = [one for one in likeliest if one is not late] or likeliest
        for program in likeliest:
            program.may_train = self._program_has_trained = True
            program.trains = program.trains or len(likeliest) == 1

    def ended(self, pid: int, when: float, error: ProgramError | None = None) -> None:
        if (program := self.running.pop(pid, None)) is None:
            return
        program.ended_at, program.error, self._last_to_end = when, error, program
        if error:
            self._dead.append(program)
        else:
            self._dead = [dead for dead in self._dead if not self._is_second_try(program, dead)]

    def vanished(self, pid: int, last_seen: float) -> None:
        """It is gone without a word, as after a signal."""
        if program := self.running.get(pid):
            message = f"`{program.script}` was killed, and its shell did not pass on by which signal"
            self.ended(pid, last_seen, {"code": 1, "time": last_seen, "message": message, "vanished": True})

    def line_failed(self, line: FailedLine, now: float) -> None:
        code = 128 - line.code if 128 < line.code < 128 + signal.SIGRTMIN else line.code
        error = ProgramError(code=code, time=now, message=line.subject)
        if program := next((dead for dead in reversed(self._dead) if _is_about(line, dead)), None):
            program.line = line
            if program.vanished and line.code != _TIMED_OUT:
                program.error = error | {"time": program.ended_at}
        elif self._stray_step_at > now - line.seconds + 1 or _RUNS_TRAINING.search(line.pipe or line.command):
            self._training_line = self._training_line or (error if code != _TIMED_OUT else None)
        elif -code in _CRASHES:
            self._crashed_line = error
        if line.is_worth_telling:
            self._untold.append((now, line))

    # What follows from it

    def lines_to_tell(self, until: float) -> list[FailedLine]:
        lines = []
        while self._untold and self._untold[0][0] <= until:
            lines.append(self._untold.popleft()[1])
        return lines

    def failures_without_a_line(self) -> list[FailedLine]:
        """Of scripts that the shell has not told of, as in a chain of `&&` or in another script."""
        return [
            FailedLine(program.error["code"], 0, program.script, "")
            for program in self._dead
            if program.error and not (program.line or program.vanished or program.script == "-c")
            if self._handling(program) is not _Handling.TESTED
        ]

    def missed_by_its_peers(self, now: float) -> ProgramError | None:
        """The death of a program that had joined the group cannot wait for the command's end."""
        overdue = (p for p in self._dead if p.joined and (p.line or now - p.ended_at > 2 * _LATE_SECONDS))
        return next((program.error for program in overdue if self._has_failed_the_rank(program)), None)

    def verdict(self, swept: Collection[int] = ()) -> ProgramError | None:
        """How the training program died, if it did. `swept` outlived the command, and we killed them."""
        for program in self._dead:
            was_swept = program.vanished and program.pid in swept
            if was_swept and (program.trains or program.is_named()) and self._has_failed_the_rank(program):
                message = f"the command ended while `{program.script}` still ran. End it with `wait`."
                return {"code": 1, "time": program.ended_at, "message": message, "exception": "UsageError"}
            if not was_swept and self._has_failed_the_rank(program):
                return program.error
        return None if self._program_has_trained else self._training_line or self._crashed_line

    def _has_failed_the_rank(self, program: Program) -> bool:
        handling = self._handling(program)
        if program.has_time_limit and program.vanished and (program.line or handling is _Handling.TESTED):
            return False  # it ran for as long as it was meant to
        if program.trains or (program.may_train and not program.vanished):
            return True
        if self._program_has_trained or self._stray_step_at > -math.inf:
            return program.is_named(_TRAINING) and handling is not _Handling.TESTED
        if self._has_named_program:
            return program.is_named()
        if program.script == "-c":
            return not self._scripts and bool(program.line and program.line.pipe)
        if handling is _Handling.UNKNOWN:
            return self._scripts == {program.script}
        return handling is _Handling.IGNORED and program is self._last_script

    def _handling(self, program: Program) -> _Handling:
        if program.line:
            return _Handling.UNKNOWN if self._reads_codes else _Handling.IGNORED
        if not program.is_traced or program.in_background:
            return _Handling.UNKNOWN
        return _Handling.TESTED if self._tests_failures else _Handling.IGNORED

    def _is_second_try(self, program: Program, dead: Program) -> bool:
        """As in a shell's own retry loop, or `train.py || train.py --resume`."""
        handling = self._handling(dead)
        is_fallback = handling is _Handling.TESTED or (handling is _Handling.UNKNOWN and not dead.trains)
        is_repeat = (program.arguments, program.setting) == (dead.arguments, dead.setting)
        return program.script == dead.script and (is_fallback or is_repeat)


def _is_about(line: FailedLine, program: Program) -> bool:
    assert program.error is not None
    text = line.pipe or line.command
    by_signal = line.code > 128 or (line.code == _TIMED_OUT and program.has_time_limit)
    has_its_code = by_signal if program.vanished else line.code == program.error["code"]
    return program.line is None and has_its_code and (os.path.basename(program.script) in text or "$" in text)
