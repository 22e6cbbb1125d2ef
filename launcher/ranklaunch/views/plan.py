"""What `--dry-run` prints."""

from __future__ import annotations

import shlex

from ranklaunch.frameworks import framework_of
from ranklaunch.plan import environment
from ranklaunch.plan.binding import Plan
from ranklaunch.spec.model import JobSpec
from ranklaunch.spec.secrets import Secrets
from ranklaunch.text import rank_ranges
from ranklaunch.views.terminal import harmless


def plan_text(spec: JobSpec, plan: Plan) -> str:
    secrets = Secrets.of(spec)
    ports = environment.MEETING_PORTS[: framework_of(spec).port_count(plan)]
    attempt = environment.Attempt(1, ports, environment.HCCL_PORTS[0] if plan.device == "ascend" else None)

    def section(title: str, launch: environment.Launch) -> str:
        variables = sorted(secrets.hide_variables(launch.added).items())
        command = shlex.join(secrets.hide(launch.argv))
        return "\n".join(
            [title, f"  command: {command}", *(f"  {name}={value}" for name, value in variables)]
        )

    parts = [
        f"{spec.name}: {len(plan.ranks)} rank(s) on {len(plan.nodes)} node(s), device {plan.device} "
        f"({framework_of(spec).collectives(plan.device)})\n"
        f"workdir: {spec.workdir}\nPorts and scratch folders are chosen anew "
        "for each run."
    ]
    for rank in plan.ranks:
        cpus = f", CPUs {rank_ranges(rank.cpus)}" if rank.cpus else ""
        title = f"rank {rank.rank}: host {plan.nodes[rank.node].host}, device {rank.card}{cpus}"
        parts.append(section(title, environment.rank_launch(spec, plan, rank, attempt)))
    if scheduler := environment.scheduler_launch(spec, plan, attempt):
        parts.append(section(f"scheduler: host {plan.nodes[0].host}", scheduler))
    parts.append(f"rank table:\n{plan.table.rstrip()}" if plan.table else "rank table: none")
    return harmless("\n\n".join(parts))
