"""Checking the nodes the way a job would meet them, and ending with a real all-reduce."""

import asyncio
import contextlib
import json
import os
import platform
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ranklaunch.background import every
from ranklaunch.cluster.interface import Cluster, Target
from ranklaunch.cluster.ray_cluster import RayCluster
from ranklaunch.control import health
from ranklaunch.control.health import Finding
from ranklaunch.driver.agent_client import AgentLost
from ranklaunch.driver.loop import Driver
from ranklaunch.driver.pair_check import Member, all_reduce_spec, can_check_pairs, check_pairs
from ranklaunch.driver.polling import Listener
from ranklaunch.driver.recorder import own_versions
from ranklaunch.driver.worker_group import WorkerGroup
from ranklaunch.errors import LaunchError
from ranklaunch.frameworks import framework_of
from ranklaunch.plan import binding, environment, placement
from ranklaunch.spec.model import JobSpec, Resources, Timeouts
from ranklaunch.spec.secrets import Secrets, looks_secret
from ranklaunch.store.writer import RunWriter
from ranklaunch.text import rank_ranges
from ranklaunch.wire import requests as rq

_WHOLE_JOB = "all nodes"
_IMPORT_SECONDS = 180
_REPORTED = re.compile(
    r"(ASCEND|HCCL|NCCL|CUDA|GLOO|MS|GLOG|OMP|TORCH|TORCHELASTIC|RANK|LOCAL|DEVICE|MASTER|VC|LAUNCH)_\w+"
    r"|(LD_LIBRARY_|PYTHON|)PATH|LD_PRELOAD|RANK|WORLD_SIZE"
)
_ALL_REDUCE_TIMEOUTS = Timeouts(placement=60, start=300)


def examine(
    spec: JobSpec | None, target: Target, tell: Callable[[str], None]
) -> tuple[list[Finding], dict[str, Any]]:
    """The findings, and a report that holds them and all that they rest on, without secrets."""
    with tempfile.TemporaryDirectory(prefix="ranklaunch-") as folder:
        return asyncio.run(_Examination(RayCluster(target), Path(folder), tell).run(spec))


class _Examination:
    def __init__(self, cluster: Cluster, folder: Path, tell: Callable[[str], None]) -> None:
        self._cluster, self._folder, self._tell = cluster, folder, tell
        self._findings: list[Finding] = []
        self._report: dict[str, Any] = {"versions": own_versions() | {"Python": platform.python_version()}}
        self._report |= {"system": platform.platform(), "nodes": {}}

    async def run(self, spec: JobSpec | None) -> tuple[list[Finding], dict[str, Any]]:
        self._secrets = Secrets.of(spec or JobSpec())
        try:
            with self._finding_on_error(_WHOLE_JOB, "cluster"):
                self._tell(self._cluster.target.opening)
                await self._cluster.open()
                spec = spec or await self._every_node_and_card()
                await self._check_nodes(spec)
                can_reduce = framework_of(spec).has_all_reduce_check
                if can_reduce and all(finding.level != "FAIL" for finding in self._findings):
                    await self._all_reduce(spec)
                else:
                    reason = "a check above failed" if can_reduce else "it needs MindSpore or torch"
                    self._findings.append(Finding(_WHOLE_JOB, "skipped", "all-reduce", reason))
        finally:
            await self._cluster.close()
        findings = [finding._replace(text=self._secrets.hide(finding.text)) for finding in self._findings]
        report = self._report | {"checks": [finding._asdict() for finding in findings]}
        return findings, self._secrets.hide(json.loads(json.dumps(report)))

    async def _every_node_and_card(self) -> JobSpec:
        offers = await self._cluster.offers()
        device, _ = placement.choose_device(JobSpec(), offers, None)
        if device == "cpu":
            counts = [1] * len(offers) if len(offers) > 1 else [2]
        else:
            cards = (int(offer.resources.get(placement.CARD_RESOURCE[device], 0)) for offer in offers)
            counts = [count for count in cards if count]
        workdir = self._folder / "workdir"
        workdir.mkdir()
        resources = Resources(nodes=len(counts), ranks_per_node=min(counts))
        return JobSpec(workdir=str(workdir), resources=resources, timeouts=_ALL_REDUCE_TIMEOUTS)

    async def _check_nodes(self, spec: JobSpec) -> None:
        def warn(text: str) -> None:
            topic = "setup" if "in `setup`" in text else "cards"
            self._findings.append(Finding(_WHOLE_JOB, "warning", topic, text))

        listener = Listener(tell=self._tell, warn=warn, environment=self._secrets.add_from)
        group = WorkerGroup(spec, self._cluster, listener)
        try:
            await group.reserve()
            self._report |= {"device": group.device, "rank_table": group.table and group.table.document}
            nodes = await every(self._check_node(spec, group, index) for index in range(len(group.agents)))
            complete = [node for node in nodes if node]
            if len(complete) == len(nodes) and not group.table:
                with self._finding_on_error(_WHOLE_JOB, "layout"):
                    self._note_plan(
                        spec, plan := binding.bind(spec, group.device, complete[: group.wanted_nodes])
                    )
                    for warning in plan.warnings:
                        warn(warning)
            if (
                len(complete) == len(nodes)
                and not group.table
                and all(finding.level != "FAIL" for finding in self._findings)
            ):
                await self._check_pairs(group, list(zip(group.agents, complete, strict=True)))
        finally:
            await group.release()

    async def _check_node(self, spec: JobSpec, group: WorkerGroup, index: int) -> binding.Node | None:
        agent, add = group.agents[index], self._findings.extend
        place = f"{agent.host} ({agent.offer.address})"
        facts: dict[str, Any] = {"cpus": len(agent.facts.cpus), "ray": dict(agent.offer.resources)}
        self._report["nodes"][place] = facts
        add(health.disk(place, agent.facts.free_bytes))
        add(health.clock(place, agent.clock_lead))
        with self._finding_on_error(place, "setup"):
            [node] = await group.prepare([agent])
            argv = [node.python, "-m", "ranklaunch_worker.checkup", "describe", spec.framework, group.device]
            env = environment.scrubbed(node.env)
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [f"{node.scratch}/lib", env.get("PYTHONPATH")]))
            output = await agent.ask(rq.RunCommand(argv, env, _IMPORT_SECONDS))
            facts |= {"software": _last_json(output), "environment": _of_interest(node.env)}
            add(health.software(place, node.python, _last_json(output), output))
            if group.device == "cpu":
                add([Finding(place, "ok", "cards", f"none needed; {len(node.cpus)} CPUs")])
                return node
            with self._finding_on_error(place, "cards"):
                node = await (
                    group.cards.with_all_addresses(agent, node)
                    if group.table
                    else group.cards.claim(index, agent, node)
                )
                facts["cards"], facts["card_addresses"] = node.cards, node.card_addresses
                is_needed = binding.needs_addresses(node, group.cards.several_nodes)
                found = list(health.cards(place, node, group.cards.generates_table and is_needed))
                add(found)
                return node if all(finding.level != "FAIL" for finding in found) else None
        return None

    def _note_plan(self, spec: JobSpec, plan: binding.Plan) -> None:
        count, check = framework_of(spec).port_count(plan), all_reduce_spec(spec)
        attempt = environment.Attempt(1, environment.MEETING_PORTS[:count])
        self._report["rank_table"] = plan.table and json.loads(plan.table)
        self._report["ranks"] = [
            {"rank": rank.rank, "host": plan.nodes[rank.node].host, "cpus": rank_ranges(rank.cpus)}
            | {"environment": _of_interest(environment.rank_launch(check, plan, rank, attempt).added)}
            for rank in plan.ranks
        ]

    async def _check_pairs(self, group: WorkerGroup, members: list[Member]) -> None:
        if can_check_pairs(group.spec, members):
            bad = await check_pairs(group, members)
            named = {f"{agent.host} ({agent.offer.address})": reason for agent, reason in bad.items()}
            self._findings.extend(health.pairs(_WHOLE_JOB, named))

    async def _all_reduce(self, spec: JobSpec) -> None:
        self._tell("running a small all-reduce")
        check = all_reduce_spec(spec).model_copy(update={"name": "doctor", "timeouts": _ALL_REDUCE_TIMEOUTS})
        writer = RunWriter.create(check.name, "", [], self._folder / "run")
        status = await Driver(check, writer, self._cluster).run()
        self._report["all_reduce"] = {key: status[key] for key in ("state", "cause", "versions")}
        self._findings.append(health.all_reduce(_WHOLE_JOB, status))

    @contextlib.contextmanager
    def _finding_on_error(self, place: str, topic: str) -> Iterator[None]:
        try:
            yield
        except LaunchError as error:  # its message holds the remedy
            self._findings.append(Finding(place, "FAIL", topic, str(error)))
        except AgentLost as lost:
            text = f"the agent on {lost.agent.host} was lost"
            self._findings.append(Finding(place, "FAIL", topic, text, "Check that node's memory and link."))


def _of_interest(env: Mapping[str, str]) -> dict[str, str]:
    """Any other variable could hold what its owner would not send away."""
    return {n: env[n] for n in sorted(env) if _REPORTED.fullmatch(n) and not looks_secret(n, env[n])}


def _last_json(output: str) -> dict[str, Any] | None:
    line = next((line for line in reversed(output.splitlines()) if line.startswith('{"python"')), None)
    return json.loads(line) if line else None
