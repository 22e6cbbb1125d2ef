"""A fault of the hook must not harm the script. It goes to the run's diagnostic log instead."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ranklaunch_worker import session

_untold: list[str] = []


@contextlib.contextmanager
def survived(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _untold.append(f"the start-up hook failed at {doing}: {error!r}")
        tell()


def tell() -> None:
    """A standby has nobody to tell until it becomes a rank."""
    while _untold and session.channel is not None:
        with contextlib.suppress(OSError):
            session.send("diagnostic", text=_untold.pop(0))
