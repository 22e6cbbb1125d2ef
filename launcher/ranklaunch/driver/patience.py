"""How long the end of an attempt waits for a node that is handing over its files."""

import math
from collections.abc import Sequence

from ranklaunch.driver.agent_client import AgentClient
from ranklaunch.spec.model import Timeouts

_LEAST_SECONDS = 30  # a card's driver may take long to let a killed rank go


class Patience:
    """A transfer that moves may take any time, unless a stop comes while outputs are being collected."""

    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self.limit = max(timeouts.storage, _LEAST_SECONDS)
        self._seconds_left = math.inf
        # For each agent, its signs of work and the seconds since the last.
        self._idle: dict[AgentClient, tuple[int, int]] = {}

    @property
    def is_used_up(self) -> bool:
        return self._seconds_left <= 0

    def stop_requested(self, is_ending: bool) -> None:
        self.limit = min(self.limit, max(self._timeouts.stop, _LEAST_SECONDS))
        if is_ending:
            self._seconds_left = min(self._seconds_left, self._timeouts.stop)

    def after_a_second(self, agents: Sequence[AgentClient], only_outputs_remain: bool) -> list[AgentClient]:
        """Those to give up on. Time is counted in calls, so that a stalled driver blames nobody."""
        self._seconds_left -= only_outputs_remain
        busy = {agent: self._idle.get(agent, (-1, 0)) for agent in agents if agent.open_requests}
        self._idle = {
            agent: (agent.signs_of_work, seconds + 1 if signs == agent.signs_of_work else 0)
            for agent, (signs, seconds) in busy.items()
        }
        return [agent for agent in busy if self.is_used_up or self._idle[agent][1] >= self.limit]
