"""The cluster that a job runs on: a private Ray that we start, or one that we join."""

import asyncio
import contextlib
import importlib
import io
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from ranklaunch.background import in_background
from ranklaunch.cluster.interface import Cluster, RayLost, Reservation, Target
from ranklaunch.cluster.private import PrivateRay
from ranklaunch.errors import InputError, LaunchError
from ranklaunch.plan.placement import Bundle, Offer

T = TypeVar("T")
_PROBE_SECONDS = 2
_FIRST_WITH_TOKENS, _UPGRADE = (2, 52), "Use Ray 2.52 or later."
_HEAD_PROBES, _HEAD_PROBE_PAUSE = 12, 5  # a head that restarts has a minute, as Ray's own nodes give it
_DRIVER_SETTINGS = {
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would print a stack for our SIGTERM
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run` it would upload the current folder
    "RAY_gcs_rpc_server_reconnect_timeout_s": str(10**6),  # after that, Ray would end this process
    "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",  # our actors are all that travels as bytecode
    "RAY_ENABLE_AUTO_CONNECT": "0",  # a late call must not start a Ray of its own
}


class RayCluster(Cluster):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._broken = asyncio.Event()
        self._private: PrivateRay | None = None
        if not target.address:
            self._private = PrivateRay(target, self._break, lambda *news: self.on_logs(*news))
        self._probing: asyncio.Future[None] | None = None
        self._ray: Any = None
        self._is_joining = False
        self._quiet = contextlib.ExitStack()
        self.may_place_ranks_here = self._private is None or self._private.head_takes_ranks

    async def open(self) -> list[str]:
        await self.close()
        self.fault, self._broken = None, asyncio.Event()
        os.environ.update(_DRIVER_SETTINGS)
        # Ray prints its remarks about dead workers and nodes there, whatever it is told.
        self._quiet.enter_context(contextlib.redirect_stdout(io.StringIO()))
        options: dict[str, Any] = {}
        if self._private:
            os.environ.update(self._private.env)
            # Ray's import takes as long as its start, so the two overlap.
            importing = in_background(lambda: importlib.import_module("ray"))
            address = await self._unless_broken(self._private.start())
            await importing
            options["_node_ip_address"] = self._private.own_address
        else:
            address = str(self.target.address)
            await _check_address(address)
        self._is_joining = True
        try:
            self._ray = await self._unless_broken(in_background(lambda: self._join(address, options)))
        except LaunchError:
            if self._private:  # its death may be the reason, and the news on its way
                await self._unless_broken(asyncio.sleep(1))
            raise
        if not self._private:
            self._probing = asyncio.ensure_future(self._probe(self._ray.get_runtime_context().gcs_address))
        self.is_open, version = True, self._ray.__version__
        if self._private and tuple(map(int, version.split(".")[:2])) < _FIRST_WITH_TOKENS:
            return [
                f"Ray {version} has no tokens, so whoever can reach its ports can run code as you. {_UPGRADE}"
            ]
        return []

    async def ask(self, call: Callable[[], T]) -> T:
        """For any call that needs Ray's head or the raylet here. Once they are dead, it never returns."""

        async def answer() -> T:
            try:
                return await in_background(call)
            except Exception as error:  # Ray has no one class for these
                await asyncio.sleep(1)  # for better news of what has died
                self._break(f"Ray failed: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
                raise

        return await self._unless_broken(answer())

    async def offers(self, seek_lost_nodes: bool = False) -> list[Offer]:
        """Ray lists a lost node for another minute; we do not."""
        if self._private and seek_lost_nodes:
            self._private.revive()
        listed = await self.ask(self._ray.nodes)
        nodes = [node for node in listed if node["Alive"] and node["Resources"].get("CPU")]
        if private := self._private:
            nodes.sort(key=lambda node: private.position_of(node["NodeManagerAddress"]))
        answering = await asyncio.gather(*(self._answers(node) for node in nodes))
        return [
            Offer(node["NodeID"], node["NodeManagerHostname"], node["NodeManagerAddress"], node["Resources"])
            for node, answers in zip(nodes, answering, strict=True)
            if answers
        ]

    def renew_leases(self) -> None:
        if self._private:
            self._private.renew_leases()

    async def reserve(self, bundles: Sequence[Bundle]) -> Reservation:
        from ranklaunch.cluster.placement_group import PlacementGroup  # it imports Ray

        return await self.ask(lambda: PlacementGroup(bundles, self.ask))

    async def close(self) -> None:
        await super().close()
        if self._probing:
            self._probing.cancel()
        ray, self._ray = self._ray, None
        if ray:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(in_background(ray.shutdown), 5)
        if self._private:
            await self._private.close()
        self._quiet.close()

    def _join(self, address: str, options: dict[str, Any]) -> Any:
        import ray

        try:
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, **options)
        except Exception as error:  # Ray has no one class for these
            reason = str(error).strip().partition("\n")[0]
            raise LaunchError(
                f"cannot join the Ray cluster at {address}: {reason} Run launch on one of the cluster's "
                "nodes, with the same Ray version and, if it has one, its token in RAY_AUTH_TOKEN."
            ) from None
        finally:
            self._is_joining = False
        return ray

    async def _probe(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        silent = 0
        while silent < _HEAD_PROBES:
            await asyncio.sleep(_HEAD_PROBE_PAUSE)
            silent = 0 if await _listens(host.strip("[]"), int(port)) else silent + 1
        self._break(f"Ray's head at {address} has not answered for a minute")

    def _break(self, fault: str) -> None:
        if self.fault is None:
            self.fault, self.is_open = fault, False
            self._broken.set()
            self.on_fault(self._lost())

    def _lost(self) -> RayLost:
        # Ray cannot be joined anew by a process that still tries to join the dead one.
        return RayLost(str(self.fault), may_restart=not self._is_joining)

    async def _unless_broken(self, work: Awaitable[T]) -> T:
        done, broken = asyncio.ensure_future(work), asyncio.ensure_future(self._broken.wait())
        done.add_done_callback(lambda _: done.cancelled() or done.exception())  # seen, if nobody waits
        try:
            await asyncio.wait([done, broken], return_when=asyncio.FIRST_COMPLETED)
            if self.fault:
                raise self._lost()
            return done.result()
        finally:
            done.cancel()
            broken.cancel()

    async def _answers(self, node: dict[str, Any]) -> bool:
        is_suspect = node["NodeID"] in self.suspects
        return not is_suspect or await _listens(node["NodeManagerAddress"], node["NodeManagerPort"])


async def _check_address(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise InputError(
            f"{address} is no Ray head's address. Give HOST:PORT, as `ray start --head` prints it."
        )
    if not await _listens(host.strip("[]"), int(port), seconds=10):
        raise LaunchError(
            f"nothing answers at {address}. Check the address, or leave out --address and RAY_ADDRESS."
        )


async def _listens(host: str, port: int, seconds: float = _PROBE_SECONDS) -> bool:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), seconds)
    except (OSError, asyncio.TimeoutError):
        return False
    writer.close()
    return True
