"""An event loop in which time jumps ahead whenever everything waits."""

from __future__ import annotations

import asyncio
import selectors
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")
_LONGEST_SECONDS = 86_400  # so that a job that would never end fails its test


def run_in_no_time(work: Coroutine[Any, Any, T]) -> T:
    now = 0.0

    class Selector(selectors.DefaultSelector):
        def select(self, timeout: float | None = None) -> list[Any]:
            nonlocal now
            if not (ready := super().select(0)):
                now += timeout + 1e-7 if timeout else 0
            if now > _LONGEST_SECONDS:
                raise TimeoutError("the simulated day is over")
            return ready

    class Loop(asyncio.SelectorEventLoop):
        def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
            async def at_once() -> Any:
                return func(*args)

            return self.create_task(at_once())

    loop = Loop(Selector())
    with mock.patch("time.monotonic", lambda: now), mock.patch("time.time", lambda: 2e9 + now):
        try:
            return loop.run_until_complete(work)
        finally:
            left = [*asyncio.all_tasks(loop), loop.create_task(asyncio.sleep(0))]
            for task in left:
                task.cancel()
            loop.run_until_complete(asyncio.wait(left))
            loop.close()
