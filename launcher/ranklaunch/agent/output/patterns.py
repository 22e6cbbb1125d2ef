"""The user's `metrics.patterns`, each searched for a limited time.

Only a signal to the main thread ends a search that backtracks without end, so this must run there.
"""

import re
import signal
from collections.abc import Callable, Sequence

CPU_SECONDS = 1.0  # for one pattern over one piece of output; a busy machine does not use it up
MAX_OVERRUNS = 3

Groups = dict[int, dict[str, str]]  # by line: what each named group matched


class Patterns:
    def __init__(self, patterns: Sequence[str], notify: Callable[[str], None]) -> None:
        self.in_use = dict.fromkeys(map(re.compile, patterns), 0)  # with how often each has overrun
        self._notify = notify

    def search(self, lines: Sequence[str]) -> list[Groups]:
        """For each pattern, in order."""
        return [self._search(pattern, lines) for pattern in list(self.in_use)]

    def _search(self, pattern: re.Pattern[str], lines: Sequence[str]) -> Groups:
        found = {}
        signal.signal(signal.SIGPROF, _time_out)
        try:
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            for index, line in enumerate(lines):
                if match := pattern.search(line):
                    found[index] = match.groupdict("")
            signal.setitimer(signal.ITIMER_PROF, 0)
        except TimeoutError:
            self.in_use[pattern] += 1
            if is_off := self.in_use[pattern] == MAX_OVERRUNS:
                del self.in_use[pattern]
            self._notify(
                f"metrics.patterns: '{pattern.pattern[:200]}' searched for more than {CPU_SECONDS:g} s, so "
                f"{'it is off for this attempt' if is_off else 'it missed some lines'}. Begin it with fixed "
                "text, and avoid a repeat inside a repeat, as in (a+)+."
            )
        return found


def _time_out(*_: object) -> None:
    raise TimeoutError
