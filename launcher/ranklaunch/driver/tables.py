"""Reading the rank table that a user or a platform has written."""

import asyncio
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from ranklaunch.errors import InputError, LaunchError
from ranklaunch.plan import platform
from ranklaunch.plan.ranktable import RankTable, parse_table
from ranklaunch.spec.model import JobSpec
from ranklaunch.text import read_text


def table_file(spec: JobSpec, env: Mapping[str, str]) -> Path | None:
    named: str | None = spec.ascend.rank_table
    if named == "auto" and spec.resources.device in ("auto", "ascend"):
        named = platform.platform_table(env)
    if named in (None, "auto", "none"):
        return None
    path = Path(str(named))
    return path / platform.MODELARTS_TABLE_NAME if path.is_dir() else path


def read_table(path: Path) -> RankTable:
    table = parse_table(read_text(path), str(path))
    if table.form == "2.0":
        raise InputError(
            f"{path} has version 2.0, which can be checked but not launched from. Use 1.0 or 1.2."
        )
    return table


async def completed_table(path: Path, seconds: float, tell: Callable[[str], None]) -> RankTable:
    if (table := read_table(path)).ready:
        return table
    tell(f"waiting for the rank table {path}, which is still initializing")
    deadline = time.monotonic() + seconds
    problem = "it is still initializing"
    while time.monotonic() < deadline:
        await asyncio.sleep(0.5)
        try:
            if (table := read_table(path)).ready:
                return table
        except InputError as error:  # perhaps caught half written
            if problem == str(error):
                raise
            problem = str(error)
    raise LaunchError(f"the rank table {path} was not completed in {seconds:g} s. Raise timeouts.placement.")
