"""Whether, and when, another attempt follows a failure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ranklaunch.agent.output.patterns import Patterns
from ranklaunch.control.failures import USAGE_CODES, Failure
from ranklaunch.spec.model import JobSpec, Rule

LONGEST_BACKOFF = 60.0
_SECONDS_FOR_OLD_RANKS = 5.0  # those of a lost driver end by themselves, and must have freed their cards
_KINDS_WITHOUT_A_PROCESS = ("node_lost", "actor_lost", "supervision", "nan")


def with_rules(rules: Sequence[Rule], failure: Failure) -> Failure:
    """As the first rule that fits would have it."""
    if failure.rank is None or failure.kind in _KINDS_WITHOUT_A_PROCESS:
        return failure
    lines = [failure.message, failure.device_error, *failure.traceback.splitlines(), *failure.last_lines]
    for rule in rules:
        has_code = rule.exit_code in (None, None if failure.kind == "hang" else failure.exit_code)
        if has_code and (rule.match is None or _is_in(rule.match, lines)):
            is_nodes_fault = rule.then == "replace_node"
            return replace(failure, is_ruled=True, retry=rule.then != "fail", is_nodes_fault=is_nodes_fault)
    return failure


def _is_in(text: str, lines: Sequence[str]) -> bool:
    """As it stands, or as a regular expression."""
    return any(text in line for line in lines) or any(Patterns([text], lambda _: None).search(lines))


class RetryBudget:
    def __init__(self, spec: JobSpec, earlier: Mapping[str, int]) -> None:
        """`earlier` counts the restarts of a lost driver, by their kind."""
        self._policy, self._allowed_losses = spec.retry, spec.node_losses
        faults = sum(count for kind, count in earlier.items() if kind not in ("node_lost", "nan"))
        self._restarts = min(faults, spec.retry.max)
        self._node_losses = earlier.get("node_lost", 0) + faults - self._restarts
        self._fruitless = 0  # attempts in a row that got no further
        self._replayed_step = -1  # of the last NaN

    def decide(self, failure: Failure, stepped: bool, got_further: bool) -> float | str:
        """The seconds to wait, or the reason to give up (empty where no retry was asked for)."""
        policy = self._policy
        if failure.kind == "nan":
            return self._after_nan(failure.step or 0)
        if failure.kind == "node_lost":
            return self._after_node_loss() if failure.retry else ""
        if failure.is_ruled and not failure.retry:
            return "a rule in retry.rules says so"
        is_spent = self._restarts >= policy.max and not (failure.is_ruled and policy.max == 0)
        at_once = _SECONDS_FOR_OLD_RANKS if failure.kind == "driver_lost" else 0.0
        # These are no fault of the training, so the nodes' budget serves when the other is spent.
        is_the_machines = failure.kind in ("ray_lost", "driver_lost") or failure.is_nodes_fault
        if is_spent and is_the_machines and failure.retry and self._after_node_loss() == 0:
            return at_once
        if is_spent and policy.max == 0:
            return self._losses_spent() if is_the_machines and failure.retry and self._allowed_losses else ""
        is_misuse = failure.exit_code in USAGE_CODES and not stepped and not failure.is_ruled
        if not failure.retry or is_misuse:
            return "another attempt would fail in the same way"
        if is_spent:
            return f"retry.max allows {policy.max} restart(s)"
        self._fruitless = 0 if got_further else self._fruitless + 1
        if self._fruitless >= policy.without_progress:
            return f"{self._fruitless} attempts in a row made no progress (retry.without_progress)"
        self._restarts += 1
        if got_further:
            return at_once
        return min(policy.backoff * 2.0 ** min(self._fruitless - 1, 30), max(LONGEST_BACKOFF, policy.backoff))

    def _after_node_loss(self) -> float | str:
        self._node_losses += 1
        return 0.0 if self._node_losses <= self._allowed_losses else self._losses_spent()

    def _losses_spent(self) -> str:
        return f"retry.node_losses allows {self._allowed_losses} lost node(s)"

    def _after_nan(self, step: int) -> float | str:
        if self._policy.on_nan == "stop":
            return "retry.on_nan is stop"
        if step <= self._replayed_step:
            return f"it came back in the replay, by step {self._replayed_step}, so it is the training's own"
        self._replayed_step = step
        return 0.0
