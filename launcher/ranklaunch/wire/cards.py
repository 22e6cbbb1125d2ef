"""What a node reports about one card."""

from typing import TypedDict


class Card(TypedDict):
    logical: int  # the id that masks use
    physical: int  # the id in rank tables and in /dev/davinciN
    chip: str  # "" if unknown
    health: str  # "" if unknown
    cpus: list[int]  # the CPUs near it; empty if unknown
    holders: list[str]  # such as "pid 4242 (python)"
    super_device_id: str | None  # A3 only
    super_pod_id: str | None  # A3 only
    uuid: str  # GPUs only


def bare_card(logical: int, physical: int) -> Card:
    """A card of which only the ids are known."""
    return Card(
        logical=logical,
        physical=physical,
        chip="",
        health="",
        cpus=[],
        holders=[],
        super_device_id=None,
        super_pod_id=None,
        uuid="",
    )


def holder(pid: str, name: str) -> str:
    return f"pid {pid} ({name})" if name else f"pid {pid}"
