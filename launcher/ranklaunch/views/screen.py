"""Lines that scroll and, on a terminal, a panel that stays under them.

Between two writes the cursor rests on the panel's first line, so "erase from here down" removes the panel
however the terminal has rewrapped it. No mode of the terminal is left changed.
"""

from __future__ import annotations

import contextlib
import importlib.util
import locale
import os
import signal
import subprocess
from collections.abc import Sequence

from ranklaunch.views.terminal import harmless

STDOUT, STDERR = 1, 2
_ERASE = "\r\x1b[J"
_WRAP, _DO_NOT_WRAP = "\x1b[?7h", "\x1b[?7l"
# Erases the panel when this process dies without doing so. The shell's prompt may be there already.
_JANITOR = r"read line; printf '\033[0m\033[?7h\033[J'"


def write(descriptor: int, text: str) -> bool:
    """False for a closed terminal or pipe, which must not end the job."""
    return _send(descriptor, f"{harmless(text)}\n")


def can_hold_a_panel(*descriptors: int) -> bool:
    """Only if they are all the same terminal: what goes through a pipe would run into the panel."""
    return (
        all(map(os.isatty, descriptors))
        and len({os.fstat(descriptor).st_rdev for descriptor in descriptors}) == 1
        and not os.environ.get("NO_COLOR")
        and os.environ.get("TERM", "dumb") not in ("", "dumb", "unknown")
        and locale.nl_langinfo(locale.CODESET).upper() == "UTF-8"
        and importlib.util.find_spec("rich") is not None  # a cluster's head need not have it
    )


class Screen:
    """Enter and leave it in the main thread."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._drawn: Sequence[str] = ()

    def __enter__(self) -> Screen:
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR],
            stdin=subprocess.PIPE,
            stdout=self._descriptor,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._handler_before = signal.signal(signal.SIGTSTP, self._suspend)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTSTP, self._handler_before)
        self.draw([], [])
        self._janitor.kill()
        self._janitor.communicate()

    def size(self) -> os.terminal_size | None:
        """None while a panel would be in the way, as under a job that was sent to the background."""
        with contextlib.suppress(OSError):  # it need not be our controlling terminal
            if os.tcgetpgrp(self._descriptor) != os.getpgrp():
                return None
        try:
            size = os.get_terminal_size(self._descriptor)
        except OSError:
            return None
        return size if size.columns and size.lines else os.terminal_size((80, 24))

    def draw(self, lines: Sequence[str], panel: Sequence[str], for_good: bool = False) -> bool:
        """Scroll the lines in, above a new panel. The panel may hold colours, and must fit."""
        if not lines and panel == self._drawn and not for_good:
            return True
        text = (_ERASE if self._drawn else "") + "".join(f"{harmless(line)}\n" for line in lines)
        if panel:
            # Its first line is empty, and takes the echo of a key such as Ctrl-C.
            text += _DO_NOT_WRAP + "\n".join(["", *panel]) + _WRAP
            text += "\n\n" if for_good else f"\r\x1b[{len(panel)}A"
        self._drawn = () if for_good else panel
        return _send(self._descriptor, text)

    def _suspend(self, *_: object) -> None:
        self.draw([], [])
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self._suspend)


def _send(descriptor: int, text: str) -> bool:
    data = text.encode(errors="backslashreplace")
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    except OSError:
        return False
    return True
