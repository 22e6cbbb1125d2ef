"""Where a user wants a job to run."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ranklaunch.cluster.interface import Target
from ranklaunch.errors import InputError


def named_target(
    address: str | None, hosts: str | Sequence[str] | None, hosts_python: str | None
) -> Target | None:
    """None if neither the arguments nor the environment name one."""
    if address and hosts is not None:
        raise InputError("give either --address or --hosts, not both.")
    if hosts is not None:
        names = [name.strip() for name in (hosts.split(",") if isinstance(hosts, str) else hosts)]
        if not names or len(set(names)) < len(names) or any(name[:1] in ("", "-") for name in names):
            raise InputError("--hosts takes distinct host names with commas between them, as in a,user@b.")
        return Target(hosts=names, hosts_python=hosts_python)
    if hosts_python:
        raise InputError("--hosts-python is for the machines in --hosts. Name them, or leave it out.")
    address = address or os.environ.get("RAY_ADDRESS")
    return Target(None if address == "local" else address) if address else None
