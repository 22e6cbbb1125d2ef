"""The Ray actor. It travels by value, unpacks our code, and passes every call to a supervisor."""

from __future__ import annotations

import errno
import importlib
import io
import os
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import ray


class RankActor:
    def __init__(self) -> None:
        self._supervisor: Any = None

    async def open(self, archive: bytes) -> dict[str, Any]:
        """Returns the node's id and the cards that Ray has assigned, or what went wrong."""
        try:
            scratch = Path(os.path.realpath(tempfile.mkdtemp(prefix="ranklaunch-")))
            zipfile.ZipFile(io.BytesIO(archive)).extractall(scratch)
            sys.path[:0] = [str(scratch / "code"), str(scratch / "lib")]
            self._supervisor = importlib.import_module("ranklaunch.node.supervisor").Supervisor(scratch)
        except OSError as error:
            return _problem(error)
        context = ray.get_runtime_context()
        return {"result": {"node": context.get_node_id(), "cards": context.get_accelerator_ids()}}

    async def call(self, method: str, *args: Any) -> dict[str, Any]:
        try:
            return {"result": await getattr(self._supervisor, method)(*args)}
        except (OSError, sys.modules["ranklaunch.errors"].LaunchError) as error:
            return _problem(error)


def _problem(error: Exception) -> dict[str, Any]:
    return {"problem": str(error), "disk_full": getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)}
