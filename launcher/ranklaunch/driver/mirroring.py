"""Keeps the mirror up, in two threads: one sends files, one the heartbeat. An outage delays only them."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Mapping

from ranklaunch.background import in_background
from ranklaunch.driver.recorder import Recorder
from ranklaunch.errors import LaunchError
from ranklaunch.store.mirror import Mirror, mirror_url
from ranklaunch.store.mirror_claim import TakenOver
from ranklaunch.store.objects import Location

_INTERVAL_SECONDS = 3.0
_RETRY_SECONDS = 1.0


class Mirroring:
    def __init__(self, storage: str, env: Mapping[str, str], recorder: Recorder) -> None:
        run = recorder.writer.run
        self.url = mirror_url(storage, run.record()["id"])
        self._mirror = Mirror(run, Location(self.url, env))
        self._is_the_run_itself = self._mirror.location.path == str(run.path)
        self._recorder = recorder
        self._pushing: asyncio.Future[None] | None = None
        self._is_behind = self._has_told_of_pruning = False
        self._is_over = threading.Event()

    async def keep_up(self) -> None:
        self._recorder.update(mirror=self.url)
        self._recorder.tell(f"mirroring to {self.url}")
        while not self._is_over.is_set():
            await self._push(everything=False)
            await asyncio.sleep(_INTERVAL_SECONDS)

    async def catch_up(self, patience: float) -> bool:
        """Send all that is missing. `patience` is for an outage; a transfer that moves may take longer."""
        is_complete = False
        try:
            is_complete = await self._push(everything=True)
            deadline = time.monotonic() + patience
            while not is_complete and not self._is_over.is_set():
                if time.monotonic() > deadline:
                    self._recorder.warn(f"the mirror {self.url} is incomplete; the run folder has everything")
                    break
                await asyncio.sleep(_RETRY_SECONDS)
                is_complete = await self._push(everything=True)
            return is_complete
        finally:
            if not is_complete or self._recorder.status["ended"] is not None:
                self._is_over.set()

    async def _push(self, everything: bool) -> bool:
        if self._is_the_run_itself:
            return True
        if self._is_over.is_set():
            return False
        if self._pushing:  # its thread goes on even if whoever waited for it was cancelled
            await asyncio.wait([self._pushing])
            self._pushing.exception()
        else:
            threading.Thread(target=self._beat, daemon=True).start()
        self._pushing = in_background(lambda: self._mirror.push(everything))
        try:
            await asyncio.shield(self._pushing)
        except TakenOver as error:
            self._is_over.set()
            self._recorder.update(mirror=None)
            self._recorder.warn(
                f"{error}: the run was resumed elsewhere. It goes on here too, without a mirror. "
                "End one of the two with `launch stop`."
            )
            return False
        except LaunchError as error:
            if not self._is_behind:
                self._recorder.warn(f"the mirror is falling behind, and will catch up when it can: {error}")
            self._is_behind = True
            return False
        if self._mirror.prune_problem and not self._has_told_of_pruning:
            self._has_told_of_pruning = True
            self._recorder.warn(f"the mirror goes on, but grows: {self._mirror.prune_problem}")
        if self._is_behind:
            self._recorder.tell("the mirror has caught up")
        self._is_behind = False
        return True

    def _beat(self) -> None:
        """Not a task of the loop, since it must go on while the driver tidies up and catches up."""
        while not self._is_over.is_set():
            with contextlib.suppress(LaunchError):  # the next push meets it too, and tells
                self._mirror.beat()
            self._is_over.wait(_INTERVAL_SECONDS)
