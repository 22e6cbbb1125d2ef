"""The two Ray actors. They travel by value, since a node may lack our code until its agent unpacks it."""

from __future__ import annotations

import asyncio
import io
import os
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import ray


def _use_code_in(scratch: Path) -> None:
    sys.path[:0] = [str(scratch / "code"), str(scratch / "lib")]


class AgentActor:
    async def open(self, archive: bytes) -> Path:
        """Returns the node's scratch folder."""
        scratch = Path(os.path.realpath(tempfile.mkdtemp(prefix="ranklaunch-")))
        zipfile.ZipFile(io.BytesIO(archive)).extractall(scratch)
        _use_code_in(scratch)
        from ranklaunch.agent.agent import Agent
        from ranklaunch.agent.host.host import Host

        self._agent = Agent(Host(scratch))
        await self._agent.actors.listen(scratch)
        return scratch

    async def answer(self, request: Any) -> Any:
        return await self._agent.answer(request)


class RankActor:
    def join(self, scratch: Path, local_rank: int) -> tuple[int, dict[str, list[str]]]:
        """Returns its pid, and the cards that Ray has assigned to it."""
        _use_code_in(scratch)
        from ranklaunch.agent.ranks.supervisor import join

        self._loop = asyncio.new_event_loop()
        self._until_the_agent_is_gone = self._loop.run_until_complete(join(scratch, local_rank))
        return os.getpid(), ray.get_runtime_context().get_accelerator_ids()

    def serve(self) -> None:
        """Never returns: an idle Ray worker's main thread would wake a hundred times a second."""
        try:
            self._loop.run_until_complete(self._until_the_agent_is_gone)
        finally:
            os._exit(0)  # its rank's guard then ends the rank
