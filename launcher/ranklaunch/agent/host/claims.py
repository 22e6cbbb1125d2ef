"""Cards and ports that no other job on this machine may take.

A claim is a Unix socket with an abstract name: it needs no shared folder or permissions, and it
ends with its process however that dies.
"""

import contextlib
import socket
import struct
import time
from collections.abc import Iterator, Sequence

import psutil


class Claims:
    def __init__(self) -> None:
        self._cards: list[socket.socket] = []
        self._ports: list[socket.socket] = []

    def take_cards(self, device: str, cards: Sequence[str]) -> dict[str, str]:
        """Take all of the cards, or none of them and return who holds which."""
        with _alone():
            claims = {card: _claim(f"{device}/{card}") for card in cards}
            taken = [claim for claim in claims.values() if claim]
            if len(taken) == len(cards):
                self._cards += taken
                return {}
            _close(taken)
            return {card: _holder(f"{device}/{card}") for card, claim in claims.items() if not claim}

    def take_ports(self, ports: Sequence[int]) -> bool:
        taken: list[socket.socket] = []
        for port in ports:
            claim = _claim(f"port/{port}") if _is_free(port) else None
            if claim is None:
                _close(taken)
                return False
            taken.append(claim)
        self._ports += taken
        return True

    def release_ports(self) -> None:
        _close(self._ports)

    def release_all(self) -> None:
        _close(self._ports)
        _close(self._cards)


def _address(name: str) -> str:
    return f"\0ranklaunch/{name}"


def _claim(name: str) -> socket.socket | None:
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(_address(name))
    except OSError:
        claim.close()
        return None
    claim.listen(128)
    return claim


def _close(claims: list[socket.socket]) -> None:
    while claims:
        claims.pop().close()


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Two jobs that claim at once could each get half of what they need."""
    deadline = time.monotonic() + 2
    while (turn := _claim("turn")) is None and time.monotonic() < deadline:
        time.sleep(0.005)
    with turn or contextlib.nullcontext():
        yield


def _holder(name: str) -> str:
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError, psutil.Error, ValueError):
        probe.setblocking(False)
        probe.connect(_address(name))
        pid, _, _ = struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return f"another launch job (agent pid {pid}, user {psutil.Process(pid).username()})"
    return "another launch job"


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True
