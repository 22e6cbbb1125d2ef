"""Noticing lines with a loss that nothing reads, and a pattern that would."""

import re

_LOSS = re.compile(r"(loss\w{0,30}[^\w.]{1,6}?(?:[a-z]{1,12}[^\w.]{1,4}?){0,2})(-?\d+\.\d+)", re.I | re.A)
_ENOUGH = 3  # different values under one label, which no dump of options has
_MOST_LABELS = 100


class UnreadLosses:
    def __init__(self) -> None:
        self._values: dict[str, set[str]] = {}
        self._has_told = False

    def forget(self) -> None:
        """A loss was read, so the lines between only repeat it."""
        self._values.clear()

    def notice(self, line: str) -> str | None:
        if self._has_told or len(self._values) > _MOST_LABELS or not (match := _LOSS.search(line)):
            return None
        label = " ".join(match[1].split())
        self._values.setdefault(label, set()).add(match[2])
        if len(self._values[label]) < _ENOUGH:
            return None
        self._has_told = True
        words = "".join(re.escape(word) + r"\s*" for word in label.split())
        pattern = words + r"'?(?P<loss>[-+.\deE]+)"
        quoted = pattern.replace("'", "''")
        # Without the line's numbers, so that all ranks say the same.
        return (
            f"lines with `{label}` and a number are not read, since their form or their step is unknown. "
            f"To chart them, start from metrics: {{patterns: ['{quoted}']}} and add (?P<step>\\d+) "
            "where the line has its step."
        )
