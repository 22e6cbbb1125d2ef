"""A command that a platform starts on every node is carried out on the first, and served by the others."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ranklaunch.cli import options
from ranklaunch.errors import InputError, LaunchError

if TYPE_CHECKING:
    from ranklaunch.cluster.interface import Target


@contextlib.contextmanager
def target_of(where: dict[str, str | None], detach: bool = False) -> Iterator[Target]:
    """On a node that only serves, this exits without running the block."""
    from ranklaunch.api.targets import named_target
    from ranklaunch.cluster.interface import Target
    from ranklaunch.plan import platform

    target = named_target(**where) or Target()
    if not (target.runs_everywhere and (peers := platform.peers(os.environ))):
        yield target
        return
    from ranklaunch.cluster import joining

    if detach:
        raise InputError("the platform would end the job with this command. Leave out --detach.")
    if peers.own:
        stops: list[int] = []
        signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
        sys.exit(joining.follow(peers, options.remark, lambda: bool(stops)))
    joining.keep_waiting(peers)
    code = 1
    try:
        yield target
        code = 0
    except (SystemExit, LaunchError) as error:
        code = error.exit_code if isinstance(error, LaunchError) else int(error.code or 0)
        raise
    finally:
        joining.dismiss(peers, code)
