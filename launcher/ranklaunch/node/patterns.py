"""The user's `metrics.patterns`, searched in a child process, which is this file run as a script.

A search holds the interpreter's lock, and only a signal to a main thread ends it. In the supervisor, one
pattern that backtracks without end would so stop everything.
"""

from __future__ import annotations

import contextlib
import json
import re
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence

CPU_SECONDS = 1.0  # for one pattern over one piece of output; a busy machine does not use it up
MAX_OVERRUNS = 3

Groups = dict[int, dict[str, str]]  # by line: what each named group matched


class Patterns:
    def __init__(self, patterns: Sequence[str], notify: Callable[[str], None]) -> None:
        self._overruns = dict.fromkeys(patterns, 0)  # of those still in use
        self._notify = notify
        self._child: subprocess.Popen[bytes] | None = None

    def __bool__(self) -> bool:
        return bool(self._overruns)

    def search(self, lines: Sequence[str]) -> list[Groups]:
        """For each pattern, in order."""
        patterns = list(self._overruns)
        if not patterns or not lines:
            return []
        try:
            answers = self._ask({"patterns": patterns, "lines": lines, "seconds": CPU_SECONDS})
        except (OSError, ValueError):
            self._overruns.clear()
            self.close()
            self._notify(
                "metrics.patterns is off for this attempt: its process was killed or could not start. "
                "Check the node's memory and its limits on processes and open files."
            )
            return []
        for pattern, (_, is_whole) in zip(patterns, answers, strict=True):
            if not is_whole:
                self._overran(pattern)
        return [dict(found) for found, _ in answers]

    def close(self) -> None:
        if self._child:
            self._child = None
            self._end_child()

    def _ask(self, request: dict[str, object]) -> list[tuple[list[tuple[int, dict[str, str]]], bool]]:
        if self._child is None:
            self._child = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            self._end_child = weakref.finalize(self, _end, self._child)
        assert self._child.stdin and self._child.stdout
        self._child.stdin.write(json.dumps(request).encode() + b"\n")
        self._child.stdin.flush()
        return list(json.loads(self._child.stdout.readline()))

    def _overran(self, pattern: str) -> None:
        self._overruns[pattern] += 1
        outcome = "it missed some lines"
        if self._overruns[pattern] == MAX_OVERRUNS:
            del self._overruns[pattern]
            outcome = "it is off for this attempt"
        self._notify(
            f"metrics.patterns: '{pattern[:200]}' searched for more than {CPU_SECONDS:g} s, so {outcome}. "
            "Begin it with fixed text, and avoid a repeat inside a repeat, as in (a+)+."
        )


def _end(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), child:  # closes its pipes, and waits
        child.kill()


def _search(pattern: str, lines: list[str], seconds: float) -> tuple[list[object], bool]:
    """What was found, and whether the time sufficed for all lines."""
    found: list[object] = []
    search = re.compile(pattern).search
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        for index, line in enumerate(lines):
            if match := search(line):
                found.append((index, match.groupdict("")))
        signal.setitimer(signal.ITIMER_PROF, 0)
    except TimeoutError:
        return found, False
    return found, True


def _time_out(*_: object) -> None:
    raise TimeoutError


def _serve() -> None:
    """Until the pipe closes, which it does when the supervisor dies too."""
    signal.signal(signal.SIGPROF, _time_out)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for request in map(json.loads, sys.stdin.buffer):
        answers = [_search(pattern, request["lines"], request["seconds"]) for pattern in request["patterns"]]
        print(json.dumps(answers), flush=True)


if __name__ == "__main__":
    _serve()
