"""`framework: none`. Every other framework overrides what it needs of this."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ranklaunch.plan.binding import Plan, Rank


class Framework:
    runs_recipes = starts_warm = False
    stale = ""  # a pattern of variables that are taken out of what every job inherits
    reserved = ""  # and of those that the spec's `env` may not set

    def port_count(self, plan: Plan) -> int:
        """How many the ranks get, free on every node."""
        return 0

    def variables(self, plan: Plan, rank: Rank, ports: Sequence[int]) -> dict[str, str]:
        return {}

    def defaults(self, plan: Plan, given: Collection[str] | None) -> dict[str, str]:
        """Variables that yield to the user's, whose names are `given`; for the scheduler, that is None."""
        return {}

    def scheduler(self, plan: Plan, ports: Sequence[int], is_recipe: bool) -> dict[str, str] | None:
        """The variables of a process that runs beside rank 0, if the framework needs one."""
        return None
