"""Telling the launcher a script's true steps, which its text gives rarely or not at all.

Output and messages reach the launcher by different ways. So each printed line is announced with its
step, by a checksum.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ranklaunch_worker import session

_LINES_A_STEP = 50  # a flood is not announced
_LONGEST_LINE = 10_000


class Teller:
    is_announcing = False
    step = _lines = 0

    @contextlib.contextmanager
    def announcing(self) -> Iterator[None]:
        """For as long as a loop runs."""
        streams = [stream for stream in (sys.__stdout__, sys.__stderr__) if hasattr(stream, "__dict__")]
        earlier = [vars(stream).get("write") for stream in streams]
        for stream in streams:
            vars(stream)["write"] = self._announcer(stream)
        self.is_announcing = True
        try:
            yield
        finally:
            self.is_announcing = False
            for stream, write in zip(streams, earlier):
                vars(stream).update(write=write) if write else vars(stream).pop("write", None)
            with contextlib.suppress(OSError):
                session.phase("continuing")  # what follows, such as an evaluation, shows no steps

    def begin(self, step: int, total: int, epoch_length: int | None) -> None:
        self.step = step
        _send(step=step, total=total, epoch_length=epoch_length or 1, is_certain=session.is_saved_by_us)

    def enter(self, step: int) -> None:
        """The lines from here on are this step's."""
        self.step, self._lines = step, 0

    def reach(self, step: int) -> None:
        self.enter(step)
        _send(step=step)
        session.on_step()

    def _announcer(self, stream: Any) -> Callable[[str], Any]:
        import zlib

        original, open_line = stream.write, ""

        def write(text: str) -> Any:
            nonlocal open_line
            if isinstance(text, str) and self.step and self._lines < _LINES_A_STEP:
                *lines, rest = (open_line + text).replace("\r", "\n").split("\n")
                open_line = rest[:_LONGEST_LINE]
                for line in filter(None, lines[:_LINES_A_STEP]):
                    self._lines += 1
                    _send(step=self.step, line=zlib.crc32(line.encode(errors="replace")))
            return original(text)

        return write


def _send(**fields: int) -> None:
    with contextlib.suppress(OSError, TypeError):  # a full disk, or a count that is not a plain number
        session.send("model_step", **fields)


teller = Teller()
