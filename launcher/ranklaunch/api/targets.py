"""Where a user wants a job to run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ranklaunch.cluster.interface import Target
from ranklaunch.errors import InputError
from ranklaunch.plan import hosts as host_lists
from ranklaunch.plan import platform
from ranklaunch.spec.limits import MAX_SPEC_BYTES
from ranklaunch.spec.model import JobSpec
from ranklaunch.text import read_text


def named_target(
    address: str | None, hosts: str | Sequence[str] | None, hosts_python: str | None
) -> Target | None:
    """None if neither the arguments nor the environment name one."""
    if address and hosts is not None:
        raise InputError("give either --address or --hosts, not both.")
    if hosts is not None:
        text = hosts if isinstance(hosts, str) else ",".join(hosts)
        is_file = isinstance(hosts, str) and ("/" in text or os.path.isfile(text))
        found = (
            host_lists.of_file(read_text(Path(text), MAX_SPEC_BYTES), text)
            if is_file
            else host_lists.of_list(text)
        )
        return Target(hosts=found.names, hosts_python=hosts_python, slots=found.slots)
    if hosts_python:
        raise InputError("--hosts-python is for the machines in --hosts. Name them, or leave it out.")
    if address := address or os.environ.get("RAY_ADDRESS"):
        return Target(None if address == "local" else address)
    peers = platform.peers(os.environ)
    return Target(hosts=peers.names, runs_everywhere=True) if peers else None


def fitted_to(target: Target, spec: JobSpec) -> JobSpec:
    """The hosts' slots are the ranks on each node, unless the spec asks for fewer."""
    resources, slots = spec.resources, sorted(set(target.slots))
    if not slots or spec.ascend.rank_table not in ("auto", "none"):
        return spec
    if resources.ranks_per_node or resources.devices:
        if (wanted := resources.ranks_on_each_node) > slots[0]:
            raise InputError(
                f"a host has {slots[0]} slot(s), and the job wants {wanted} ranks on each. Lower -n."
            )
        return spec
    if len(slots) > 1:
        raise InputError(
            f"the hosts have from {slots[0]} to {slots[-1]} slots, and all nodes run as many ranks. "
            "Say how many with -n."
        )
    return spec.model_copy(update={"resources": resources.model_copy(update={"ranks_per_node": slots[0]})})
