"""From typing the command until every rank of train.py has made its first step."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from benchmarks.launchers import Trial, under_launch, under_msrun
from benchmarks.rows import Row, alternate
from ranklaunch.cluster.interface import Target
from ranklaunch.cluster.private import PrivateRay


def measure(folder: Path, rounds: int) -> list[Row]:
    """With more rounds than the other groups, since msrun waits for heartbeats at random intervals."""
    cold_2, msrun_2 = alternate(
        5 * rounds, lambda: _seconds(under_launch(folder, 2, 1)), lambda: _seconds(under_msrun(folder, 2, 1))
    )
    with _standing_cluster() as cluster:
        cold_8, warm_8, msrun_8 = alternate(
            2 * rounds,
            lambda: _seconds(under_launch(folder, 8, 1)),
            lambda: _seconds(under_launch(folder, 8, 1, env=cluster)),
            lambda: _seconds(under_msrun(folder, 8, 1)),
        )
    return [
        Row("cold start to first step, 2 ranks", "s", cold_2, "msrun", msrun_2, at_most=1.0),
        Row("cold start to first step, 8 ranks", "s", cold_8, "msrun", msrun_8, at_most=0.8),
        Row("the same on a running Ray cluster, 8 ranks", "s", warm_8, "msrun", msrun_8, at_most=0.6),
    ]


def _seconds(start: AbstractContextManager[Trial]) -> float:
    with start as trial:
        return trial.first_step() - trial.began


@contextlib.contextmanager
def _standing_cluster() -> Iterator[dict[str, str]]:
    """The environment in which `launch` joins it."""
    ray = PrivateRay(Target())
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        try:
            yield ray.env | {"RAY_ADDRESS": loop.run_until_complete(ray.start())}
        finally:
            loop.run_until_complete(ray.close())
