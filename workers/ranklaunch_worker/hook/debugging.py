"""`breakpoint()` in a rank. pdb talks through the rank's channel, to which `launch debug` attaches."""

from __future__ import annotations

import functools
import io
import pdb
import time
from types import FrameType
from typing import Any

from ranklaunch_worker import protocol

_LONGEST_ANSWER = 100_000


class _Terminal(io.StringIO):
    def __init__(self, channel: protocol.Channel) -> None:
        super().__init__()
        self._channel = channel

    def readline(self, *_: Any) -> str:  # type: ignore[override]
        self.answer(waits=True)
        while (line := self._channel.take_debug_line()) is None:
            time.sleep(5 * protocol.POLL_SECONDS)
        return f"{line}\n"

    def answer(self, waits: bool) -> None:
        self._channel.send("debug", text=self.getvalue()[-_LONGEST_ANSWER:], waits=waits)
        self.seek(self.truncate(0))


class _Debugger(pdb.Pdb):
    def __init__(self, channel: protocol.Channel) -> None:
        self._terminal = _Terminal(channel)
        super().__init__(stdin=self._terminal, stdout=self._terminal, nosigint=True)

    def set_continue(self) -> None:
        super().set_continue()
        self._terminal.answer(waits=False)


_debugger_of = functools.cache(_Debugger)


def wait_in(frame: FrameType, channel: protocol.Channel) -> None:
    _debugger_of(channel).set_trace(frame)
