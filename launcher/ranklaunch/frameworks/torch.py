"""The variables of torchrun. Rank 0 hosts the store at which the ranks meet."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ranklaunch.frameworks.none import Framework

if TYPE_CHECKING:
    from ranklaunch.plan.binding import Plan, Rank
    from ranklaunch.plan.environment import Attempt
    from ranklaunch.spec.model import JobSpec


class Torch(Framework):
    join_call = "torch.distributed.init_process_group()"
    cpu_collectives = "gloo"
    has_all_reduce_check = True
    needs_rank_table = False  # without one, torch_npu's ranks meet as they do under torchrun
    warm_modules = ("torch", "torch._dynamo")  # every optimizer imports the second, which takes as long
    importers = ("transformers", "accelerate", "torchvision", "torch_npu", "lightning", "pytorch_lightning")
    reserved = (
        r"(|GROUP_|ROLE_)(RANK|WORLD_SIZE)|LOCAL_WORLD_SIZE|MASTER_(ADDR|PORT)|TORCHELASTIC_USE_AGENT_STORE"
    )

    def port_count(self, plan: Plan) -> int:
        return 1

    def variables(self, spec: JobSpec, plan: Plan, rank: Rank, attempt: Attempt) -> dict[str, str]:
        return {
            **dict.fromkeys(("RANK", "ROLE_RANK"), str(rank.rank)),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(len(plan.ranks))),
            "LOCAL_WORLD_SIZE": str(plan.nodes[rank.node].ranks),
            "GROUP_RANK": str(rank.node),
            "GROUP_WORLD_SIZE": str(len(plan.nodes)),
            "ROLE_NAME": "default",
            "MASTER_ADDR": plan.address_of(0),
            "MASTER_PORT": str(attempt.ports[0]),
            "TORCHELASTIC_RESTART_COUNT": str(attempt.number - 1),
            "TORCHELASTIC_MAX_RESTARTS": str(spec.retry.max),
            "TORCHELASTIC_RUN_ID": attempt.run_id,
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }

    def tuning(self, ranks_on_node: int) -> dict[str, str]:
        threads = {"OMP_NUM_THREADS": "1"} if ranks_on_node > 1 else {}
        return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **threads}
