"""MindSpore's dynamic cluster, as msrun sets it up: the ranks meet at a scheduler."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from ranklaunch.frameworks.none import Framework

if TYPE_CHECKING:
    from ranklaunch.plan.binding import Plan, Rank
    from ranklaunch.plan.environment import Attempt
    from ranklaunch.spec.model import JobSpec

# MindSpore's own limits end a job whose rank merely lags 30 s. The launcher notices deaths and hangs.
_A_WEEK = "604800"
_PATIENCE = dict.fromkeys(("MS_TOPO_TIMEOUT", "MS_NODE_TIMEOUT", "MS_CPU_COMM_OP_TIMEOUT"), _A_WEEK)
# A rank learns that all have come, and later leaves, only at a heartbeat: by default every 3 to 5 s.
_QUICK_HEARTBEAT = dict.fromkeys(("MS_RETRY_INTERVAL_LOWER", "MS_RETRY_INTERVAL_UPPER"), "1")
_MOST_QUICK_RANKS = 128  # beyond, MindSpore itself slows its polling to spare the scheduler


class MindSpore(Framework):
    runs_recipes = has_all_reduce_check = True
    warm_modules = ("mindspore",)
    stale = r"MS_(SCHED_.*|ROLE|NODE_ID|WORKER_(NUM|IP)|SERVER_NUM|SIMULATION_LEVEL)"
    stale += "|MINDSPORE_HCCL_CONFIG_PATH"

    def port_count(self, plan: Plan) -> int:
        return 1

    def variables(self, spec: JobSpec, plan: Plan, rank: Rank, attempt: Attempt) -> dict[str, str]:
        return _meeting(plan, rank.node, attempt.ports) | {
            "MS_ROLE": "MS_WORKER",
            "MS_NODE_ID": str(rank.rank),
        }

    def defaults(self, plan: Plan, given: Collection[str] | None) -> dict[str, str]:
        if given is None:
            return _PATIENCE
        is_quick = len(plan.ranks) <= _MOST_QUICK_RANKS and _QUICK_HEARTBEAT.keys().isdisjoint(given)
        return _PATIENCE | (_QUICK_HEARTBEAT if is_quick else {})

    def scheduler(self, plan: Plan, ports: Sequence[int], is_recipe: bool) -> dict[str, str] | None:
        if is_recipe and len(plan.ranks) == 1:  # a script may call init() even when it is alone
            return None
        return _meeting(plan, 0, ports) | {"MS_ROLE": "MS_SCHED"}


def _meeting(plan: Plan, node: int, ports: Sequence[int]) -> dict[str, str]:
    values = {
        "MS_SCHED_HOST": plan.address_of(0),
        "MS_SCHED_PORT": str(ports[0]),
        "MS_WORKER_NUM": str(len(plan.ranks)),
    }
    if ":" in plan.address_of(node):
        values["MS_WORKER_IP"] = plan.address_of(node)  # MindSpore cannot find an IPv6 address by itself
    return values
