"""Whether, and when, another attempt follows a failure."""

from __future__ import annotations

from ranklaunch.control.failures import USAGE_CODES, Failure
from ranklaunch.spec.model import Retry

LONGEST_BACKOFF = 60.0


class RetryBudget:
    def __init__(self, policy: Retry) -> None:
        self._policy = policy
        self._restarts = 0
        self._node_losses = 0
        self._fruitless = 0  # attempts in a row that got no further

    def decide(self, failure: Failure, stepped: bool, got_further: bool) -> float | str:
        """The seconds to wait, or the reason to give up (empty where no retry was asked for)."""
        policy = self._policy
        if failure.kind == "node_lost":
            if not failure.retry:
                return ""
            self._node_losses += 1
            spent = f"retry.node_losses allows {policy.node_losses} lost node(s)"
            return 0.0 if self._node_losses <= policy.node_losses else spent
        # Ray's death takes the nodes with it, so their budget serves when the other is spent.
        if failure.kind == "ray_lost" and failure.retry and self._restarts >= policy.max:
            self._node_losses += 1
            if self._node_losses <= policy.node_losses:
                return 0.0
        if policy.max == 0:
            return ""
        if not failure.retry or (failure.exit_code in USAGE_CODES and not stepped):
            return "another attempt would fail in the same way"
        if self._restarts >= policy.max:
            return f"retry.max allows {policy.max} restart(s)"
        self._fruitless = 0 if got_further else self._fruitless + 1
        if self._fruitless >= policy.without_progress:
            return f"{self._fruitless} attempts in a row made no progress (retry.without_progress)"
        self._restarts += 1
        if got_further:
            return 0.0
        return min(policy.backoff * 2.0 ** min(self._fruitless - 1, 30), max(LONGEST_BACKOFF, policy.backoff))
