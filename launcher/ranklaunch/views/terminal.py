"""Making a rank's output safe and readable on a terminal."""

from __future__ import annotations

import re

# Whole sequences first (CSI, then OSC and the other strings, then two-character ones), then lone controls.
_CONTROL = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]"
    r"|\x1b[\]PX^_][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)"
    r"|\x1b[ -/]*[0-~]"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def harmless(text: str) -> str:
    """Without anything that could drive a terminal. Tabs and newlines stay."""
    return _CONTROL.sub("", text)


def one_line(value: object) -> str:
    return " ".join(harmless(str(value)).split())


def displayed_lines(data: bytes) -> list[str]:
    """Of a line that was redrawn, such as a progress bar, only the last state."""
    text = data.decode(errors="backslashreplace").removesuffix("\n")
    if "\r" in text or "\b" in text:
        text = "\n".join(_last_state(line) for line in text.split("\n"))
    return harmless(text).split("\n")


def _last_state(line: str) -> str:
    states = re.split(r"\r|\x08{4,}", line)
    return next((state for state in reversed(states) if harmless(state).strip()), "")
