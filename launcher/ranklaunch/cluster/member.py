"""The driver's handle on one actor. Every call ends as soon as the actor is known to be lost."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from ranklaunch.errors import LaunchError
from ranklaunch.plan.placement import Offer

_OPEN_SECONDS = 120


class MemberLost(Exception):
    def __init__(self, member: Member) -> None:
        self.member = member


class NodeDiskFull(LaunchError):
    pass


class Member:
    def __init__(
        self, handle: Any, offer: Offer, kill: Callable[[], object], ray_error: type[Exception]
    ) -> None:
        self.offer, self.host = offer, offer.host
        self.is_open = False
        self.fell_silent = False  # rather than died
        self.was_abandoned = False  # we gave up waiting for its files
        self.open_calls = 0  # without the standing polls
        self.signs_of_work = 0
        self._handle, self._kill, self._ray_error = handle, kill, ray_error
        self._lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def is_lost(self) -> bool:
        return self._lost.done()

    async def open(self, archive: Any) -> dict[str, Any]:
        facts: dict[str, Any] = await self._result(self._handle.open.remote(archive), _OPEN_SECONDS)
        self.is_open = True
        return facts

    async def call(self, method: str, *args: Any, silence: int | None = None) -> Any:
        """With `silence`, an actor that takes more seconds than that to answer counts as lost."""
        if self.is_lost:
            raise MemberLost(self)
        is_work = not method.startswith("poll_")
        self.open_calls += is_work
        try:
            return await self._result(self._handle.call.remote(method, *args), silence)
        except self._ray_error as error:
            if hasattr(error, "traceback_str"):
                raise
            self._give_up()  # Ray could not even send it
            raise MemberLost(self) from None
        finally:
            self.open_calls -= is_work
            self.signs_of_work += is_work

    def renew_lease(self) -> None:
        """From any thread, without waiting for an answer."""
        if self.is_open and not self.is_lost:
            self._handle.call.remote("renew_lease")

    def dismiss(self) -> None:
        self._give_up()
        self._kill()

    async def _result(self, reference: Any, silence: int | None) -> Any:
        answer = asyncio.wrap_future(reference.future())
        answer.add_done_callback(lambda done: done.cancelled() or done.exception())  # seen, if nobody waits
        waited = 0
        while not answer.done() and not self.is_lost:
            # Counted in seconds that we were awake, so that a stalled driver blames nobody.
            await asyncio.wait([answer, self._lost], timeout=1, return_when=asyncio.FIRST_COMPLETED)
            waited += 1
            if waited == silence and not answer.done():
                self.fell_silent = True
                self._give_up()
        error = answer.exception() if answer.done() else None
        if error is not None and (hasattr(error, "traceback_str") or not isinstance(error, self._ray_error)):
            raise error  # raised by our own code in the actor
        if error is not None or not answer.done():
            self._give_up()
            raise MemberLost(self)
        reply = answer.result()
        if "problem" in reply:
            raise (NodeDiskFull if reply["disk_full"] else LaunchError)(
                f"on {self.offer.host}: {reply['problem']}"
            )
        return reply["result"]

    def _give_up(self) -> None:
        if not self.is_lost:
            self._lost.set_result(None)
