"""Whether a rank's training program has died behind a shell that does not say so.

A command may run several programs, and only the one that trains decides the rank's fate. Each Python program
tells of its beginning and its end through the start-up hook. Of other programs, only the shell tells.
"""

from __future__ import annotations

import math
import os
import re
import signal
from collections import deque
from dataclasses import dataclass
from typing import Any

from ranklaunch.node.shell import FailedLine

Error = dict[str, Any]  # as the hook reports one: code, time, message, traceback, exception

_LATE_SECONDS = 0.5  # for a program's last steps to come through a pipe, or its code from the shell
_TRAINING_NAME = r"(run_)?(pre_?)?(train|fine_?tune)(_\w+|\d*)"
_RUNS_TRAINING = re.compile(rf"(^|(python[\d.]*|\bbash|\bsh)( -\S+)* )(\S*/)?{_TRAINING_NAME}\.(py|sh)\b")
_CRASHES = (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


@dataclass
class Program:
    pid: int
    arguments: list[str]  # Python's
    is_traced: bool  # the shell that reports failed lines has started it
    reads_a_pipe: bool
    trains: bool = False
    joined: bool = False
    ended_at: float = math.inf
    error: Error | None = None
    line: FailedLine | None = None

    @property
    def script(self) -> str:
        return next((word for word in self.arguments if word == "-c" or not word.startswith("-")), "-c")

    @property
    def is_named_for_training(self) -> bool:
        name = os.path.basename(self.script).removesuffix(".py").rpartition(".")[2]
        return bool(re.fullmatch(_TRAINING_NAME, name))

    @property
    def was_expected_to_fail(self) -> bool:
        """As after `||` or `if`, where the shell reports nothing."""
        return self.is_traced and self.line is None


class Casualties:
    def __init__(self) -> None:
        self.running: dict[int, Program] = {}
        self._dead: list[Program] = []
        self._last: Program | None = None
        self._last_to_end: Program | None = None
        self._has_named_program = self._program_has_trained = False
        self._stray_step_at = -math.inf  # when a step was last printed that no Python program can claim
        self._crashed_line: Error | None = None
        self._training_line: Error | None = None
        self._untold: deque[tuple[float, FailedLine]] = deque(maxlen=100)

    def began(self, program: Program) -> None:
        self.running[program.pid] = program
        self._has_named_program = self._has_named_program or program.is_named_for_training
        if not program.reads_a_pipe or self._last is None:
            self._last = program

    def trains(self, pid: int, joined: bool = False) -> None:
        if program := self.running.get(pid):
            program.trains = self._program_has_trained = True
            program.joined = program.joined or joined

    def printed_a_step(self, now: float) -> None:
        late = self._last_to_end
        suspects = [*self.running.values(), *([late] if late and now - late.ended_at < _LATE_SECONDS else [])]
        if not suspects:
            self._stray_step_at = now
            return
        printer = max(suspects, key=lambda p: (p.trains, p.is_named_for_training, not p.reads_a_pipe, p.pid))
        printer.trains = self._program_has_trained = True

    def ended(self, pid: int, when: float, error: Error | None = None) -> None:
        if (program := self.running.pop(pid, None)) is None:
            return
        program.ended_at, program.error, self._last_to_end = when, error, program
        if error:
            self._dead.append(program)
        else:
            self._dead = [dead for dead in self._dead if not _is_second_try(program, dead)]

    def vanished(self, pid: int, last_seen: float) -> None:
        """It is gone without a word, as after a signal."""
        if program := self.running.get(pid):
            message = f"`{program.script}` was killed, and its shell did not pass on by which signal"
            self.ended(pid, last_seen, {"code": 1, "time": last_seen, "message": message, "vanished": True})

    def line_failed(self, line: FailedLine, now: float) -> None:
        error = _error_of(line, now)
        program = next((dead for dead in reversed(self._dead) if _is_about(line, dead)), None)
        if program and program.error:
            program.line = line
            if program.error.get("vanished"):
                program.error = error | {"time": program.ended_at}
        elif self._stray_step_at > now - line.seconds + 1 or _RUNS_TRAINING.search(line.pipe or line.command):
            self._training_line = self._training_line or error
        elif -error["code"] in _CRASHES:
            self._crashed_line = error
        if line.is_worth_telling:
            self._untold.append((now, line))

    def lines_to_tell(self, until: float) -> list[FailedLine]:
        lines = []
        while self._untold and self._untold[0][0] <= until:
            lines.append(self._untold.popleft()[1])
        return lines

    def missed_by_its_peers(self, now: float) -> Error | None:
        """The death of a program that had joined the group cannot wait for the command's end."""
        overdue = (p for p in self._dead if p.joined and (p.line or now - p.ended_at > 2 * _LATE_SECONDS))
        return next((program.error for program in overdue), None)

    def verdict(self, left_some_running: bool = False) -> Error | None:
        """How the training program died, if it did."""
        for program in self._dead:
            if program.error and self._is_the_trainer(program, left_some_running):
                return program.error
        return None if self._program_has_trained else self._training_line or self._crashed_line

    def _is_the_trainer(self, program: Program, left_some_running: bool) -> bool:
        if program.trains:
            return True
        another_trained = self._program_has_trained or self._stray_step_at > -math.inf
        if program.is_named_for_training:
            return not (another_trained and program.was_expected_to_fail)
        was_killed_by_us = left_some_running and bool(program.error and program.error.get("vanished"))
        is_excused = another_trained or self._has_named_program or program.was_expected_to_fail
        return program is self._last and not is_excused and not was_killed_by_us


def _is_second_try(program: Program, dead: Program) -> bool:
    """As in a shell's own retry loop, or `train.py || train.py --resume`."""
    is_fallback = dead.was_expected_to_fail and program.script == dead.script
    return is_fallback or program.arguments == dead.arguments


def _is_about(line: FailedLine, program: Program) -> bool:
    assert program.error is not None
    text = line.pipe or line.command
    has_its_code = line.code > 128 if program.error.get("vanished") else line.code == program.error["code"]
    return program.line is None and has_its_code and (os.path.basename(program.script) in text or "$" in text)


def _error_of(line: FailedLine, now: float) -> Error:
    code = 128 - line.code if 128 < line.code < 128 + signal.SIGRTMIN else line.code
    return {"code": code, "time": now, "message": line.subject}
