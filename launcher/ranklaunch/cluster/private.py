"""A Ray of the job's own: a head on this machine and, given hosts, a node on each over ssh or srun."""

import asyncio
import contextlib
import ipaddress
import os
import resource
import secrets
import socket
import sys
from collections.abc import Awaitable, Callable, Iterable

import psutil

from ranklaunch.cluster import joining
from ranklaunch.cluster.hosts import Host, srun_command, ssh_command
from ranklaunch.cluster.interface import RayLost, Target
from ranklaunch.errors import LaunchError

HOST_LEASE_SECONDS = 15
_LARGEST_MESSAGE = 64 << 20
_LEAST_OPEN_FILES = 128  # enough for eight ranks; with 48, Ray's head stops answering


class PrivateRay:
    def __init__(
        self,
        target: Target,
        on_death: Callable[[str], None] = lambda what: None,
        on_logs: Callable[[str, str], None] = lambda host, text: None,
    ) -> None:
        self._on_death = on_death
        self._watching: list[asyncio.Future[None]] = []
        hosts, by_srun = target.hosts, target.srun_addresses
        pythons = [target.hosts_python] if target.hosts_python else [sys.executable, "python3", "python"]
        self._head = Host("this machine")
        if target.runs_everywhere:
            patience = joining.PATIENCE_SECONDS
            self._others = [
                Host(name, joining.command_to_reach(name), patience=patience) for name in hosts[1:]
            ]
        elif by_srun is None:
            own = next((name for name in hosts if _is_this_machine(name)), None)
            self._others = [Host(name, ssh_command(name, pythons)) for name in hosts if name != own]
        else:
            self._others = [Host(name, srun_command(name, pythons), at) for name, at in by_srun.items()]
        for host in (self._head, *self._others):
            host.on_logs = on_logs
        self.head_takes_ranks = len(self._others) < len(hosts) or not hosts
        self._names = list(hosts)
        self._revivals: dict[Host, asyncio.Future[None]] = {}
        self._head_address = ""
        self.own_address = "127.0.0.1"
        self.env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1" if self._others else "0",  # 0 keeps it on loopback
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # else a dashboard tells Ray's server that it sends none
            "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
            "RAY_worker_niceness": "0",  # by default 15, which the ranks would inherit
            # A raylet that is quicker than its own object store would sleep a second before it tries again.
            "RAY_raylet_client_connect_timeout_milliseconds": "20",
            "RAY_raylet_client_num_connect_attempts": "500",
            # These would go to a dashboard that we do not start.
            "RAY_enable_metrics_collection": "0",
            "RAY_task_events_report_interval_ms": "0",
            "RAY_enable_core_worker_ray_event_to_aggregator": "0",
            "RAY_memory_monitor_refresh_ms": "0",  # it would kill our small actors for a rank's memory
            # Ray ends a process that reads from the object store of a dead raylet, so nothing goes there.
            "RAY_max_direct_call_object_size": str(_LARGEST_MESSAGE),
            "RAY_task_rpc_inlined_bytes_limit": str(_LARGEST_MESSAGE),
        }

    def position_of(self, address: str) -> int:
        """Where the node stands in the list of hosts."""
        others = {host.name: host.address for host in self._others}
        addresses = [others.get(name, self.own_address) for name in self._names]
        return addresses.index(address) if address in addresses else 0

    async def start(self) -> str:
        self._head_address = ""
        _check_loopback()
        _allow_enough_open_files()
        await _all_or_every_error(host.connect() for host in (self._head, *self._others))
        routes = (_own_address_toward(host.address) for host in self._others)
        outward = (own for own in routes if not ipaddress.ip_address(own).is_loopback)
        self.own_address = next(outward, "127.0.0.1")
        self._head_address = await self._start_on(self._head, self.own_address, self.head_takes_ranks, None)
        await _all_or_every_error(self._join(host) for host in self._others)
        return self._head_address

    def renew_leases(self) -> None:
        for host in self._others:
            host.renew_lease()

    def revive(self) -> None:
        """Try again, in the background, to bring in the hosts that were lost."""

        async def rejoin(host: Host) -> None:
            with contextlib.suppress(LaunchError):
                await host.connect()
                await self._join(host)
                return
            await host.close()
            await asyncio.sleep(2)

        for host in self._others:
            if not host.is_up and (host not in self._revivals or self._revivals[host].done()):
                self._revivals[host] = asyncio.ensure_future(rejoin(host))

    async def close(self) -> None:
        for task in (*self._revivals.values(), *self._watching):
            task.cancel()
        self._watching = []
        await asyncio.gather(*(host.close() for host in (self._head, *self._others)))

    async def _join(self, host: Host) -> None:
        await self._start_on(host, host.address, True, HOST_LEASE_SECONDS)

    async def _start_on(self, host: Host, address: str, takes_ranks: bool, lease: float | None) -> str:
        """Start Ray there, and watch for its death. Returns the head's address."""

        async def watch() -> None:
            if what := await host.until_ray_dies():
                self._on_death(what)

        order = {"head": self._head_address, "address": address, "takes_ranks": takes_ranks, "lease": lease}
        head_address = await host.start(order | {"env": self.env})
        self._watching.append(asyncio.ensure_future(watch()))
        return head_address


async def _all_or_every_error(jobs: Iterable[Awaitable[None]]) -> None:
    errors = [error for error in await asyncio.gather(*jobs, return_exceptions=True) if error is not None]
    for error in errors:
        if isinstance(error, RayLost) or not isinstance(error, LaunchError):
            raise error
    if errors:
        raise LaunchError("\n".join(map(str, errors)))


def _check_loopback() -> None:
    """Without it, Ray would try for minutes to reach its own head."""
    try:
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname(), timeout=10).close()
    except OSError as error:
        raise LaunchError(
            f"this machine cannot reach itself at 127.0.0.1: {error.strerror or error}. No other network is "
            "needed, but loopback must be up: `ip link set lo up`."
        ) from None


def _allow_enough_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < _LEAST_OPEN_FILES:
        raise LaunchError(
            f"a process may open only {hard} files here, and Ray needs {_LEAST_OPEN_FILES} or more. "
            "Have the hard limit of `ulimit -n` raised, to 4096 for a large job."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))


def _is_this_machine(name: str) -> bool:
    own = {address.address for addresses in psutil.net_if_addrs().values() for address in addresses}
    return name in own or name in ("localhost", os.uname().nodename)


def _own_address_toward(address: str) -> str:
    # Connecting a datagram socket only looks up the route; nothing is sent.
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 9))
        except OSError:
            raise LaunchError(
                f"there is no route from here to {address}. Launch from one of the hosts."
            ) from None
        return str(probe.getsockname()[0])
