"""`framework: none`. Every other framework overrides what it needs of this."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ranklaunch.plan.binding import Plan, Rank
    from ranklaunch.plan.environment import Attempt
    from ranklaunch.spec.model import JobSpec


class Framework:
    runs_recipes = has_all_reduce_check = False
    cpu_collectives = "MCCL"
    needs_rank_table = True  # on Ascend
    join_call = "mindspore.communication.init()"  # for a script that does not, and so trains alone
    warm_modules: Sequence[str] = ()  # what a standby imports ahead; the first is the framework itself
    importers: Sequence[str] = ()  # libraries that begin by importing it
    stale = ""  # a pattern of variables that are taken out of what every job inherits
    reserved = ""  # and of those that the spec's `env` may not set

    def collectives(self, device: str) -> str:
        """The name of the library through which the ranks exchange their gradients."""
        return {"ascend": "HCCL", "gpu": "NCCL"}.get(device, self.cpu_collectives)

    def port_count(self, plan: Plan) -> int:
        """How many the ranks get, free on every node."""
        return 0

    def variables(self, spec: JobSpec, plan: Plan, rank: Rank, attempt: Attempt) -> dict[str, str]:
        return {}

    def tuning(self, ranks_on_node: int) -> dict[str, str]:
        """Defaults that are read as the framework is imported."""
        return {}

    def defaults(self, plan: Plan, given: Collection[str] | None) -> dict[str, str]:
        """Variables that yield to the user's, whose names are `given`; for the scheduler, that is None."""
        return {}

    def scheduler(self, plan: Plan, ports: Sequence[int], is_recipe: bool) -> dict[str, str] | None:
        """The variables of a process that runs beside rank 0, if the framework needs one."""
        return None
