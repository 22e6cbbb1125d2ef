"""Thousands of simulated ranks under the real driver, and what a real agent costs it on Ray.

Each simulated job (see `simulation.made_up`) runs in real time, in a new process that may open 1,024 files.
Its agents and ranks run in a second thread, and the CPU time is that of the driver's. The memory is what the
whole process's peak adds to that after the imports.

For Ray's cost, one driver polls few and then many real agents, each with one silent rank, all on this
machine. The difference in its process's CPU time is divided by the difference in agents.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import resource
import shutil
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import psutil

from benchmarks.apart import in_fresh_process
from benchmarks.rows import Row, alternate
from ranklaunch.cluster.interface import Target
from ranklaunch.cluster.ray_cluster import RayCluster
from ranklaunch.driver.agent_client import AgentClient
from ranklaunch.driver.polling import Listener, poll
from ranklaunch.plan.placement import TOKEN_CPUS, Bundle
from ranklaunch.wire.events import Point
from simulation.made_up import CARDS, Job, Rank

_SMALL, _LARGE = 512, 4096
_WARM_UP, _STEPS = 5, 25
_FEW_AGENTS, _MANY_AGENTS, _POLLING_SECONDS = 1, 33, 15


class _Cost(NamedTuple):
    share: float  # of a core, while the ranks step
    lag: float  # the longest time from a step until the run folder had it
    kilobytes: float  # for each rank


def measure(folder: Path, rounds: int) -> list[Row]:
    small, large = alternate(rounds, *(functools.partial(_cost, folder, size) for size in (_SMALL, _LARGE)))
    for_an_agent = in_fresh_process(_ray_cost, rounds)
    name = f"{_LARGE:,} simulated ranks on {_LARGE // CARDS} agents, a step a second"
    return [
        Row(f"the driver's CPU for {name}", "% of a core", [100 * cost.share for cost in large], at_most=100),
        Row("the longest wait of a step for the run folder", "s", [cost.lag for cost in large]),
        Row(
            "memory for each of them",
            "kB",
            [cost.kilobytes for cost in large],
            f"of {_SMALL}",
            [cost.kilobytes for cost in small],
            at_most=1.25,
        ),
        Row("the driver's CPU for polling one real agent through Ray", "% of a core", for_an_agent),
    ]


def _cost(folder: Path, world_size: int) -> _Cost:
    try:
        return in_fresh_process(_simulate, folder / "simulated", world_size)
    finally:
        shutil.rmtree(folder / "simulated", ignore_errors=True)


def _simulate(folder: Path, world_size: int) -> _Cost:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    marks: list[tuple[float, float]] = []  # the time and the CPU time at each step of the last rank

    async def train(rank: Rank) -> None:
        for step in range(1, _WARM_UP + _STEPS + 1):
            await rank.step(step)
            if rank.number == world_size - 1 and step >= _WARM_UP:
                marks.append((time.monotonic(), time.clock_gettime(drivers_clock)))

    drivers_clock = time.pthread_getcpuclockid(threading.get_ident())
    before = psutil.Process().memory_info().rss
    job = Job(folder, {"resources": {"nodes": world_size // CARDS, "ranks_per_node": CARDS}}, train)
    job.agents_loop = asyncio.new_event_loop()
    threading.Thread(target=job.agents_loop.run_forever, daemon=True).start()
    store = job.writer.add_metrics
    lags: list[float] = []

    def store_and_time(attempt: int, by_rank: Mapping[int, Sequence[Point]]) -> None:
        store(attempt, by_rank)
        lags.extend(time.time() - points[0][0] for points in by_rank.values() if points[0][1] > _WARM_UP)

    with mock.patch.object(job.writer, "add_metrics", store_and_time):
        status = asyncio.run(job.drive())
    # Not getrusage, whose peak may be that of the parent process.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
    stored = sum(point["name"] == "loss" for point in job.run.metrics())
    (began, cpu_before), (ended, cpu_after) = marks[0], marks[-1]
    if status["state"] != "succeeded" or stored != world_size * (_WARM_UP + _STEPS):
        raise RuntimeError(f"the simulated job went wrong: {stored} steps are stored; {status['cause']}")
    if ended - began > _STEPS + 0.5:
        raise RuntimeError(f"the ranks could not keep their pace: {_STEPS} steps took {ended - began:.1f} s")
    return _Cost((cpu_after - cpu_before) / (ended - began), max(lags), (peak - before) / 1e3 / world_size)


def _ray_cost(rounds: int) -> list[float]:
    async def share(agents: list[AgentClient]) -> float:
        began = time.process_time()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(poll(agents, cluster, Listener()), _POLLING_SECONDS)
        return 100 * (time.process_time() - began) / _POLLING_SECONDS

    async def samples() -> list[float]:
        await cluster.open()
        try:
            [offer], agents = await cluster.offers(), list[AgentClient]()
            reservations = []  # each ends its actors when it is dropped
            for _ in range(_MANY_AGENTS):
                reservations.append(await cluster.reserve([Bundle(1, {"CPU": TOKEN_CPUS}, (offer.id,))]))
                await reservations[-1].is_placed(within=60)
                agents += map(AgentClient, await reservations[-1].start_actors([offer]))
            more = _MANY_AGENTS - _FEW_AGENTS
            return [(await share(agents) - await share(agents[:_FEW_AGENTS])) / more for _ in range(rounds)]
        finally:
            await cluster.close()

    cluster = RayCluster(Target())
    return asyncio.run(samples())
