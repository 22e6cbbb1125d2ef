"""What ranks need on their nodes to find each other: the rank table, and free ports."""

import random
from collections.abc import Sequence

from ranklaunch.background import a_few_at_a_time, every
from ranklaunch.driver.agent_client import AgentClient
from ranklaunch.errors import LaunchError
from ranklaunch.frameworks import framework_of
from ranklaunch.plan import environment
from ranklaunch.plan.binding import Plan
from ranklaunch.spec.model import JobSpec
from ranklaunch.wire import requests as rq


async def write_table(plan: Plan, agents: Sequence[AgentClient]) -> None:
    async def write(agent: AgentClient, path: str) -> None:
        await agent.ask(rq.Remove([path]))
        await agent.ask(rq.Write(path, 0, text))

    if text := (plan.table or "").encode():
        await a_few_at_a_time(map(write, agents, map(environment.table_path, plan.nodes)))


async def claim_ports(
    spec: JobSpec, plan: Plan, agents: Sequence[AgentClient]
) -> tuple[list[int], int | None]:
    """Those at which the ranks meet, and the first of HCCL's. They are the same on every node."""

    async def claim(count: int, within: range) -> list[int]:
        for _ in range(50):
            first = random.randrange(within.start, within.stop - count, count) if count else 0
            ports = list(range(first, first + count))
            if not count or all(await every(agent.ask(rq.ClaimPorts(ports)) for agent in agents)):
                return ports
        raise LaunchError(
            f"found no {count} free port(s) from {within.start} to {within.stop - 1}. Free some."
        )

    meeting = await claim(framework_of(spec).port_count(plan), environment.MEETING_PORTS)
    hccl = await claim(environment.HCCL_PORT_COUNT if plan.device == "ascend" else 0, environment.HCCL_PORTS)
    return meeting, min(hccl, default=None)
