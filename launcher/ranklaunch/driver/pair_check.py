"""All-reduces between pairs of nodes, to find one that is broken or slow. No attempt may be running."""

import asyncio
import contextlib
import re
from collections.abc import Sequence

from ranklaunch.background import every
from ranklaunch.control.bad_nodes import FEWEST_FOR_PAIRS, Pair, bad_among_pairs, rounds_of_pairs
from ranklaunch.driver.agent_client import AgentClient, AgentLost
from ranklaunch.driver.meeting import claim_ports, write_table
from ranklaunch.driver.worker_group import WorkerGroup
from ranklaunch.errors import LaunchError
from ranklaunch.frameworks import framework_of
from ranklaunch.plan import binding, environment
from ranklaunch.plan.binding import Node
from ranklaunch.spec.model import JobSpec
from ranklaunch.wire import requests as rq
from ranklaunch_worker.protocol import ALL_REDUCE_TIMED, CHANNEL_VARIABLE

LIMIT_SECONDS = 180.0
Member = tuple[AgentClient, Node]


def can_check_pairs(spec: JobSpec, members: Sequence[Member]) -> bool:
    return framework_of(spec).has_all_reduce_check and len(members) >= FEWEST_FOR_PAIRS


def all_reduce_spec(spec: JobSpec) -> JobSpec:
    kept = spec.model_dump(include={"workdir", "setup", "python", "resources", "ascend", "env", "framework"})
    return JobSpec(**kept, run=["python", "-m", "ranklaunch_worker.checkup", "all-reduce", spec.framework])


async def check_pairs(group: WorkerGroup, members: Sequence[Member]) -> dict[AgentClient, str]:
    """The bad nodes, each with what is wrong."""
    group.listener.tell(f"checking {len(members)} nodes with all-reduces between pairs")
    members = sorted(members, key=lambda member: member[1].address)  # as MindSpore wants them on Ascend
    seconds: dict[Pair, float | None] = {}
    for pairs in rounds_of_pairs(len(members)):
        times = await every(_time_pair(group, [members[index] for index in pair]) for pair in pairs)
        seconds.update(zip(pairs, times, strict=True))
    return {members[index][0]: reason for index, reason in bad_among_pairs(seconds).items()}


async def _time_pair(group: WorkerGroup, pair: Sequence[Member]) -> float | None:
    agents = [agent for agent, _ in pair]
    commands: list[asyncio.Future[str]] = []
    times = []
    try:
        ranks = await _start(group, pair, commands)
        for ending in asyncio.as_completed(ranks):
            if not (said := re.search(rf"{ALL_REDUCE_TIMED}(\S+)", output := await ending)):
                raise LaunchError(output[-2000:])
            times.append(float(said[1]))
    except (AgentLost, LaunchError) as error:
        group.listener.diagnose(f"no all-reduce between {agents[0].host} and {agents[1].host}: {error}")
        return None
    finally:
        for agent in agents:  # the scheduler, and ranks that wait for one that has failed
            with contextlib.suppress(AgentLost):
                await agent.ask(rq.EndCommands())
        await asyncio.gather(*commands, return_exceptions=True)
    group.listener.diagnose(f"an all-reduce between {agents[0].host} and {agents[1].host}: {max(times)} s")
    return max(times)


async def _start(
    group: WorkerGroup, pair: Sequence[Member], commands: list[asyncio.Future[str]]
) -> list[asyncio.Future[str]]:
    """Returns the ranks' commands. They, and the scheduler's, are also added to `commands`."""

    def run(node: int, launch: environment.Launch) -> asyncio.Future[str]:
        env = {name: value for name, value in launch.env.items() if name != CHANNEL_VARIABLE}
        asking = pair[node][0].ask(rq.RunCommand(launch.argv, env, LIMIT_SECONDS))
        commands.append(asyncio.ensure_future(asking))
        return commands[-1]

    spec = all_reduce_spec(group.spec)
    plan = binding.bind(spec, group.device, [node for _, node in pair])
    await write_table(plan, agents := [agent for agent, _ in pair])
    attempt = environment.Attempt(1, *await claim_ports(spec, plan, agents))
    if scheduler := environment.scheduler_launch(spec, plan, attempt):
        run(0, scheduler)
    return [run(rank.node, environment.rank_launch(spec, plan, rank, attempt)) for rank in plan.ranks]
