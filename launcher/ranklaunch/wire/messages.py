"""A request goes down and gets one reply. Events come up unasked. All are frozen, and travel pickled."""

from __future__ import annotations

import errno
import traceback
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from ranklaunch.errors import DiskFull, LaunchError

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # Python 3.10 lacks it, and only type checkers read it

    def dataclass_transform(**_):
        return lambda cls: cls


R = TypeVar("R")


@dataclass_transform(frozen_default=True)
class Message:
    """Every subclass is a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(frozen=True)(cls)


class Request(Message, Generic[R]):
    def reply(self, value: R) -> R:
        """Whoever serves a request returns through this, so that mypy checks the reply's type."""
        return value


class Peer(Protocol):
    """A rank's supervisor, as its agent sees it."""

    async def ask(self, request: Request[R]) -> R: ...


class AgentPeer(Peer, Protocol):
    """An agent, as the driver sees it."""

    host: str


class Problem(Message):
    """Travels in place of a reply."""

    text: str
    is_disk_full: bool = False
    trace: str = ""  # of a fault in ranklaunch itself

    @classmethod
    def of(cls, error: Exception) -> Problem:
        if not isinstance(error, OSError | LaunchError):
            return cls(repr(error), trace="".join(traceback.format_exception(error)))
        is_full = isinstance(error, DiskFull) or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT)
        return cls(str(error), is_full)

    def error(self, prefix: str = "") -> Exception:
        kind = RuntimeError if self.trace else DiskFull if self.is_disk_full else LaunchError
        error = kind(prefix + self.text)
        error.__cause__ = RuntimeError(self.trace) if self.trace else None
        return error


async def reply_or_problem(reply: Awaitable[R]) -> R | Problem:
    try:
        return await reply
    except Exception as error:
        return Problem.of(error)
