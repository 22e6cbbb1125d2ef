"""Keeps the mirror up, in a thread. An outage delays it and nothing else."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping

from ranklaunch.background import in_background
from ranklaunch.driver.recorder import Recorder
from ranklaunch.errors import LaunchError
from ranklaunch.store.mirror import Mirror, mirror_url
from ranklaunch.store.objects import Location

_INTERVAL_SECONDS = 3


class Mirroring:
    def __init__(self, storage: str, env: Mapping[str, str], recorder: Recorder) -> None:
        run = recorder.writer.run
        self.url = mirror_url(storage, run.record()["id"])
        self._mirror = Mirror(run, Location(self.url, env))
        self._is_the_run_itself = self._mirror.location.path == str(run.path)
        self._recorder = recorder
        self._pushing: asyncio.Future[None] | None = None
        self._is_behind = False

    async def keep_up(self) -> None:
        self._recorder.update(mirror=self.url)
        self._recorder.tell(f"mirroring to {self.url}")
        while True:
            await self._push(everything=False)
            await asyncio.sleep(_INTERVAL_SECONDS)

    async def catch_up(self, patience: float) -> bool:
        """Send all that is missing. `patience` is for an outage; a transfer that moves may take longer."""
        deadline = time.monotonic() + patience
        while not await self._push(everything=True):
            if time.monotonic() > deadline:
                self._recorder.warn(f"the mirror {self.url} is incomplete; the run folder has everything")
                return False
            await asyncio.sleep(1)
        return True

    async def _push(self, everything: bool) -> bool:
        if self._is_the_run_itself:
            return True
        if self._pushing:  # its thread goes on even if whoever waited for it was cancelled
            await asyncio.wait([self._pushing])
            self._pushing.exception()
        self._pushing = in_background(lambda: self._mirror.push(everything))
        try:
            await asyncio.shield(self._pushing)
        except LaunchError as error:
            if not self._is_behind:
                self._recorder.warn(f"the mirror is falling behind, and will catch up when it can: {error}")
            self._is_behind = True
            return False
        if self._is_behind:
            self._recorder.tell("the mirror has caught up")
        self._is_behind = False
        return True
