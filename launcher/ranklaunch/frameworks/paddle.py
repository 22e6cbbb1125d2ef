"""The variables of `paddle.distributed.launch`."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from ranklaunch.frameworks.none import Framework

if TYPE_CHECKING:
    from ranklaunch.plan.binding import Plan, Rank
    from ranklaunch.plan.environment import Attempt
    from ranklaunch.spec.model import JobSpec

_SINGLE_NAMES = r"PADDLE_(MASTER|NNODES|RANK_IN_NODE|CURRENT_ENDPOINT)|FLAGS_selected_[gn]pus"


class Paddle(Framework):
    cpu_collectives = "gloo"
    stale = rf"PADDLE_(TRAINER|GLOBAL_|LOCAL_).*|{_SINGLE_NAMES}"
    reserved = rf"PADDLE_((GLOBAL|LOCAL)_(SIZE|RANK)|TRAINER_(ID|ENDPOINTS)|TRAINERS_NUM)|{_SINGLE_NAMES}"

    def port_count(self, plan: Plan) -> int:
        return 1 + max(node.ranks for node in plan.nodes)  # where they meet, and one for each local rank

    def variables(self, spec: JobSpec, plan: Plan, rank: Rank, attempt: Attempt) -> dict[str, str]:
        ports = attempt.ports
        endpoints = [f"{plan.address_of(peer.node)}:{ports[1 + peer.local_rank]}" for peer in plan.ranks]
        values = {
            "PADDLE_MASTER": f"{plan.address_of(0)}:{ports[0]}",
            "PADDLE_NNODES": str(len(plan.nodes)),
            "PADDLE_LOCAL_SIZE": str(plan.nodes[rank.node].ranks),
            "PADDLE_CURRENT_ENDPOINT": endpoints[rank.rank],
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            **dict.fromkeys(("PADDLE_GLOBAL_SIZE", "PADDLE_TRAINERS_NUM"), str(len(plan.ranks))),
            **dict.fromkeys(("PADDLE_GLOBAL_RANK", "PADDLE_TRAINER_ID"), str(rank.rank)),
            **dict.fromkeys(("PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"), str(rank.local_rank)),
        }
        if plan.device != "cpu":
            values[f"FLAGS_selected_{'gpus' if plan.device == 'gpu' else 'npus'}"] = str(rank.device_id)
        return values

    def defaults(self, plan: Plan, given: Collection[str] | None) -> dict[str, str]:
        on_ascend = {"PADDLE_DISTRI_BACKEND": "xccl", "PADDLE_XCCL_BACKEND": "npu"}
        return {"cpu": {"PADDLE_DISTRI_BACKEND": "gloo"}, "ascend": on_ascend}.get(plan.device, {})
