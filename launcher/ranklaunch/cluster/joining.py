"""Nodes that find each other without ssh, because their platform has started `launch` on each of them.

The first node drives. Every other one listens for it, and gives each of its calls what ssh would: a
`ray_host` on the connection's two ends. Run as a program, this module is the driver's end of such a call.
"""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from ranklaunch.cluster.hosts import BOOTSTRAP
from ranklaunch.errors import LaunchError
from ranklaunch.plan.platform import Peers, peers

PATIENCE_SECONDS = 600  # a platform's nodes do not all start at once
_GREETING_SECONDS = 10
_DISMISSAL_SECONDS = 15
_CALL_SECONDS = 60  # between the first node's signs of life
_HOST, _STAY = b"host", b"stay"  # any other request is the job's exit code


def command_to_reach(host: str) -> list[str]:
    return [sys.executable, "-c", f"import sys; del sys.path[0]; from {__name__} import relay; relay()", host]


def follow(job: Peers, tell: Callable[[str], None], is_stopped: Callable[[], bool] = lambda: False) -> int:
    """On any node but the first, until that one ends. Returns its exit code.

    A platform stops all nodes at once, so a stop here waits for the ranks, which the first node lets save.
    """
    is_dual = socket.has_dualstack_ipv6()
    try:
        family = socket.AF_INET6 if is_dual else socket.AF_INET
        server = socket.create_server(("", job.port), family=family, dualstack_ipv6=is_dual)
    except OSError as error:
        raise LaunchError(
            f"cannot listen on port {job.port}: {error.strerror}. Give all another in LAUNCH_JOIN_PORT."
        ) from None
    tell(f"this is node {job.own} of {len(job.names)}; {job.names[0]} drives the job, and has its output")
    hosts: list[subprocess.Popen[bytes]] = []
    deadline = time.monotonic() + PATIENCE_SECONDS
    with server:
        server.settimeout(1)
        while time.monotonic() < deadline:
            if hosts := [host for host in hosts if host.poll() is None]:
                deadline = time.monotonic() + PATIENCE_SECONDS
            elif is_stopped():
                return 128 + signal.SIGTERM
            with contextlib.suppress(TimeoutError), server.accept()[0] as call:
                if (request := _request_in(call, job, tell)) == _HOST:
                    own = call.getsockname()[0].removeprefix("::ffff:")
                    env = os.environ | {"SSH_CONNECTION": f"- - {own} {job.port}"}
                    argv, fd = [sys.executable, "-c", BOOTSTRAP], call.fileno()
                    hosts.append(subprocess.Popen(argv, stdin=fd, stdout=fd, env=env, start_new_session=True))
                elif request == _STAY:
                    deadline = time.monotonic() + PATIENCE_SECONDS
                elif request is not None:
                    for host in hosts:  # each leaves by itself, at the latest when its lease runs out
                        host.wait()
                    return int(request)
    raise LaunchError(
        f"{job.names[0]} has not called for {PATIENCE_SECONDS} s. Read its output, and check that it can "
        f"reach port {job.port} here."
    )


def keep_waiting(job: Peers) -> None:
    """For as long as this process lives, also while it needs no node, as for the mirror's last uploads."""

    def call_again() -> None:
        while True:
            time.sleep(_CALL_SECONDS)
            _tell_all(job, _STAY, 0)

    threading.Thread(target=call_again, daemon=True).start()


def dismiss(job: Peers, exit_code: int) -> None:
    _tell_all(job, str(exit_code).encode(), _DISMISSAL_SECONDS)


def _tell_all(job: Peers, request: bytes, seconds: float) -> None:
    def tell(host: str) -> None:
        with contextlib.suppress(OSError, EOFError, AuthenticationError):
            _call(host, job, request, seconds).close()

    with ThreadPoolExecutor(min(len(job.names), 256)) as pool:
        pool.map(tell, job.names[1:])


def relay() -> None:
    def pump(source: int, target: int) -> None:
        with contextlib.suppress(OSError), open(target, "wb", closefd=False) as file:
            while data := os.read(source, 1 << 16):
                file.write(data)
                file.flush()

    def send() -> None:
        pump(0, call.fileno())
        with contextlib.suppress(OSError):
            call.shutdown(socket.SHUT_WR)

    job, parent = peers(os.environ), os.getppid()
    if job is None:
        sys.exit("the platform's variables are not set")
    try:
        call = _call(sys.argv[1], job, _HOST, PATIENCE_SECONDS - 10, lambda: os.getppid() == parent)
    except (EOFError, AuthenticationError):
        sys.exit("it has refused this node, or has another LAUNCH_JOIN_TOKEN")
    except OSError as error:
        sys.exit(f"no launch answers on its port {job.port} ({error})")
    threading.Thread(target=send, daemon=True).start()
    pump(call.fileno(), 1)


def _call(
    host: str, job: Peers, request: bytes, seconds: float, is_wanted: Callable[[], bool] = lambda: True
) -> socket.socket:
    deadline = time.monotonic() + seconds
    while True:
        try:
            call = socket.create_connection((host, job.port), timeout=5)
            break
        except OSError:
            if time.monotonic() > deadline or not is_wanted():
                raise
            time.sleep(0.25)
    with _greeting(call) as connection:
        answer_challenge(connection, job.key)
        deliver_challenge(connection, job.key)
        connection.send_bytes(request)
    return call


def _request_in(call: socket.socket, job: Peers, tell: Callable[[str], None]) -> bytes | None:
    """None for a caller that is not the job's first node."""
    caller = "a caller"
    try:
        caller = call.getpeername()[0].removeprefix("::ffff:")
        if not job.has_token and caller not in {
            info[4][0] for info in socket.getaddrinfo(job.names[0], None)
        }:
            raise AuthenticationError(f"that is not the address of {job.names[0]}")
        with _greeting(call) as connection:
            deliver_challenge(connection, job.key)
            answer_challenge(connection, job.key)
            return connection.recv_bytes(16)
    except (OSError, EOFError, AuthenticationError, AssertionError) as error:
        tell(f"refused {caller}: {error!r}. If it is the first node, give all the same LAUNCH_JOIN_TOKEN")
        return None


@contextlib.contextmanager
def _greeting(call: socket.socket) -> Iterator[Connection]:
    """With a time limit, so that a silent caller holds nobody up."""

    def limit(seconds: int) -> None:
        call.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))

    call.setblocking(True)
    limit(_GREETING_SECONDS)
    with Connection(os.dup(call.fileno())) as connection:
        yield connection
    limit(0)
