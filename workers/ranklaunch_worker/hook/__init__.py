"""The start-up hook, which gives unchanged Python scripts an error report, an exit barrier,
stack dumps and the replica check.

It runs in every Python process of a rank. Only a process that has joined the collective group
waits at the barrier or speaks for the rank, so helper processes pass untouched.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import sys
import time

from ranklaunch_worker import protocol, session
from ranklaunch_worker.hook import exits, frameworks, mishaps, presence


def install() -> None:
    if session.channel is not None:
        with mishaps.survived("its installation"):
            Hook().begin()


class Hook:
    """Made before the framework is imported. It is idle until `begin`, which a standby calls much later."""

    def __init__(self, in_spare: bool = False) -> None:
        self._pid: int | None = None
        self._versions: dict[str, str] = {}
        self._presence: presence.Presence | None = None
        self._exit = exits.ExitWatch(self._report_failure, in_spare)
        self._framework = frameworks.FrameworkWatch(self._announce, self._joined, self._refuse)

    def begin(self) -> None:
        assert session.channel is not None
        self._channel: protocol.Channel = session.channel
        self._pid = os.getpid()
        mishaps.tell()
        with mishaps.survived("its beginning"):
            if self._versions:
                session.send("framework", versions=self._versions)
            self._stacks = open(self._channel.stacks(self._pid), "ab")  # noqa: SIM115  (open for life)
            faulthandler.register(protocol.STACKS_SIGNAL, self._stacks, all_threads=True)
            self._presence = presence.Presence(self._channel, self._stacks, self._exit.requested)
            if not self._presence.is_started_by_python():
                self._presence.begin()
        if not os.environ.get("PYTHONBREAKPOINT"):  # which chooses another debugger, or none
            sys.breakpointhook = self._break
        if protocol.DRILL_VARIABLE in os.environ:
            self._framework.begin_drill(self._channel)
        atexit.register(self._forget_stacks)
        self._finish_first()

    def _break(self, *_: object, **__: object) -> None:
        from ranklaunch_worker.hook import debugging

        debugging.wait_in(sys._getframe(1), self._channel)

    def _announce(self, name: str, module: object) -> None:
        self._versions["Python"] = sys.version.split()[0]
        if version := getattr(module, "__version__", None):
            self._versions[name] = str(version)
        session.send("framework", versions=self._versions)
        self._finish_first()

    def _joined(self) -> None:
        self._finish_first()
        if self._presence:
            with mishaps.survived("its beginning"):
                self._presence.begin()

    def _finish_first(self) -> None:
        # The last handler runs first: ours must precede the framework's, which closes the links.
        atexit.unregister(self._finish)
        atexit.register(self._finish)

    def _report_failure(self, failure: exits.Failure) -> None:
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                self._channel.send("error", joined=self._framework.joined, **failure)

    def _refuse(self, message: str) -> None:
        """Not with an exception, which the script might catch."""
        self._exit.refuse(message)
        os._exit(2)

    def _finish(self) -> None:
        if os.getpid() != self._pid or self._exit.failed():
            return
        if session.unfinished:
            self._refuse(session.unfinished)
        with contextlib.suppress(OSError):
            self._framework.hand_in_digest()
            if self._framework.joined:
                self._wait_for_peers()
        if self._presence:
            self._presence.end()

    def _wait_for_peers(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        self._channel.send("barrier")
        while not self._channel.release(os.getpid()).exists() and self._channel.folder.exists():
            time.sleep(protocol.POLL_SECONDS)

    def _forget_stacks(self) -> None:
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                self._channel.stacks(os.getpid()).unlink()
