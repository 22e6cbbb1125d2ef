"""The command and the environment of each rank and of the scheduler."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ranklaunch.frameworks import FRAMEWORKS, framework_of
from ranklaunch.plan.binding import Node, Plan, Rank
from ranklaunch.plan.cards import MASK_VARIABLE
from ranklaunch.spec.command import Command, build_command, filled, placeholders, with_arguments
from ranklaunch.spec.model import Device, JobSpec
from ranklaunch_worker import protocol
from ranklaunch_worker.protocol import TRAINER

# Left over from another launcher, each of these would select another cluster, table or rank.
_STALE = re.compile(
    r"(OMPI|PMIX)_.*|RANK_TABLE_FILE(_V_1_0)?|HELP_CLUSTER|ASCEND_DEVICE_ID|LAUNCH_CHECKPOINT|RAY_AUTH_TOKEN|"
    + "LAUNCH_(NODES|JOIN_TOKEN)|"
    + f"{protocol.SAVE_EVERY_VARIABLE}|"
    + "|".join(framework.stale for framework in FRAMEWORKS.values())
)

# Clear of MindSpore's worker ports (8118-12213), Ray's (10002-19999) and the kernel's (32768-60999).
MEETING_PORTS = range(20000, 32768)
HCCL_PORTS = range(61000, 65504)
HCCL_PORT_COUNT = 32


@dataclass(frozen=True)
class Attempt:
    number: int
    ports: Sequence[int]  # as many as the framework wants
    hccl_port: int | None = None
    checkpoint_dirs: Mapping[int, str] = field(default_factory=dict)  # by rank
    checkpoint_files: Mapping[int, str] = field(default_factory=dict)
    from_step: int = 0
    run_id: str = "<run id>"


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    added: dict[str, str]  # on top of the node's scrubbed environment
    env: dict[str, str]


def table_path(node: Node) -> str:
    return f"{node.scratch}/rank_table.json"


def output_folder(node: Node, rank: int) -> str:
    return f"{node.scratch}/outputs/rank-{rank}"


def rank_launch(spec: JobSpec, plan: Plan, rank: Rank, attempt: Attempt) -> Launch:
    node = plan.nodes[rank.node]
    known = _placeholders(spec, node, rank, attempt)
    command = _command(spec, node, known, is_resumed=rank.rank in attempt.checkpoint_dirs)
    keeps_checkpoints = rank.rank == 0 or spec.checkpoints.ranks == "all"
    values = {
        "RANK_ID": str(rank.rank),
        "RANK_SIZE": str(len(plan.ranks)),
        "DEVICE_ID": str(rank.device_id),
        "DEVICE_NUM": str(node.ranks),
        "LOCAL_RANK": str(rank.local_rank),
        "LAUNCH_ATTEMPT": str(attempt.number),
        "LAUNCH_RUN_ID": attempt.run_id,
        "LAUNCH_DEVICE": plan.device,
        "LAUNCH_OUTPUT_DIR": output_folder(node, rank.rank),
        protocol.KEEPS_CHECKPOINTS_VARIABLE: str(int(keeps_checkpoints)),
        protocol.CHECK_REPLICAS_VARIABLE: str(int(spec.check_replicas and spec.recipe is None)),
        **command.variables,
    }
    if rank.rank in attempt.checkpoint_dirs:
        values["LAUNCH_CHECKPOINT"] = attempt.checkpoint_dirs[rank.rank]
    if spec.checkpoints.every or spec.checkpoints.watch:
        values[protocol.SAVE_EVERY_VARIABLE] = str(spec.checkpoints.every or protocol.NEVER)
    if plan.device != "cpu":
        values[MASK_VARIABLE[plan.device]] = ",".join(node.cards)
    if plan.table:
        values["RANK_TABLE_FILE"] = table_path(node)
    defaults = _tuning(spec, plan.device, node)
    if attempt.hccl_port:
        defaults["HCCL_IF_BASE_PORT"] = str(attempt.hccl_port)
    values |= framework_of(spec).variables(spec, plan, rank, attempt)
    defaults |= framework_of(spec).defaults(plan, {*node.env, *spec.env})
    open_ended = {name: value for name, value in _added(spec, node, {}).items() if name in spec.env}
    values = {
        name: filled(value, known) for name, value in open_ended.items() if placeholders([value])
    } | values
    return _launch(spec, node, command.argv, defaults, values, f"attempt-{attempt.number}-rank-{rank.rank}")


def scheduler_launch(spec: JobSpec, plan: Plan, attempt: Attempt) -> Launch | None:
    node, framework = plan.nodes[0], framework_of(spec)
    if (values := framework.scheduler(plan, attempt.ports, spec.recipe is not None)) is None:
        return None
    values |= {"RANK_ID": "0", "RANK_SIZE": str(len(plan.ranks))}
    argv, defaults = [node.python, "-m", "ranklaunch_worker.scheduler"], framework.defaults(plan, None)
    return _launch(spec, node, argv, defaults, values, f"attempt-{attempt.number}-scheduler")


def shared_environment(spec: JobSpec, device: Device, node: Node, cards: Iterable[str]) -> dict[str, str]:
    """What a node's ranks have in common, and what is settled before the first attempt."""
    mask = {} if device == "cpu" else {MASK_VARIABLE[device]: ",".join(cards)}
    return scrubbed(node.env) | _added(spec, node, _tuning(spec, device, node)) | mask


def base_environment(users: Mapping[str, str], nodes: Mapping[str, str], is_local: bool) -> dict[str, str]:
    """What `setup` starts from: the user's own environment here, and elsewhere the one that Ray was given."""
    if is_local:
        return scrubbed({**users, **{name: nodes[name] for name in MASK_VARIABLE.values() if name in nodes}})
    for_all_nodes = {
        name: users[name] for name in users if name.startswith(("HCCL_", "NCCL_")) and name != "HCCL_IF_IP"
    }
    return scrubbed({**for_all_nodes, **nodes})


def scrubbed(env: Mapping[str, str]) -> dict[str, str]:
    return {name: env[name] for name in env if not _STALE.fullmatch(name)}


def _launch(
    spec: JobSpec, node: Node, argv: list[str], defaults: Mapping[str, str], values: dict[str, str], role: str
) -> Launch:
    added = _added(spec, node, defaults) | values | {protocol.CHANNEL_VARIABLE: f"{node.scratch}/{role}"}
    rest = added.get("PYTHONPATH") or node.env.get("PYTHONPATH")
    added["PYTHONPATH"] = f"{node.scratch}/lib:{rest}" if rest else f"{node.scratch}/lib"
    return Launch(argv, added, scrubbed(node.env) | added)


def _added(spec: JobSpec, node: Node, defaults: Mapping[str, str]) -> dict[str, str]:
    base = scrubbed(node.env)
    added = {name: base.get(name, value) for name, value in {"PYTHONUNBUFFERED": "1", **defaults}.items()}
    for name, value in spec.env.items():
        # `setup` starts from `env`. What it adds to a search path, such as CANN's libraries, must stay.
        is_extended = name.endswith("PATH") and f":{value}:" in f":{base.get(name, '')}:"
        added[name] = base.get(name, value) if is_extended else value
    added["PATH"] = f"{node.python_folder}:{added.get('PATH') or base.get('PATH') or os.defpath}"
    return added


def _placeholders(spec: JobSpec, node: Node, rank: Rank, attempt: Attempt) -> dict[str, object]:
    values = {f"params.{name}": value for name, value in spec.params.items()}
    for name, source in spec.inputs.items():
        values[f"inputs.{name}"] = node.inputs.get(name) or (
            f"<copy of {source}>" if "://" in source else source
        )
    return values | {
        "run.id": attempt.run_id,
        "after.dir": node.after[0],
        "after.file": node.after[1],
        "checkpoint.dir": attempt.checkpoint_dirs.get(rank.rank, ""),
        "checkpoint.file": attempt.checkpoint_files.get(rank.rank, ""),
        "checkpoint.step": str(attempt.from_step),
    }


def _command(spec: JobSpec, node: Node, values: Mapping[str, object], is_resumed: bool) -> Command:
    if spec.run is None:
        params = {
            name: build_command([value], values).argv[0] if isinstance(value, str) else value
            for name, value in spec.params.items()
        }
        if spec.checkpoints.every:
            params.setdefault("checkpoint_every", 0)
        return Command([node.python, "-m", TRAINER, str(spec.recipe), json.dumps(params)], {})
    if spec.resume_args and is_resumed:
        return build_command(with_arguments(spec.run, spec.resume_args), values)
    return build_command(spec.run, values)


def _tuning(spec: JobSpec, device: Device, node: Node) -> dict[str, str]:
    defaults = framework_of(spec).tuning(node.ranks)
    # Only recipes: these two can change the last bits, and a script must give what it gives under msrun.
    if device == "cpu" and spec.recipe:
        defaults["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # with AVX-512, oneDNN takes its slow reference convolution
        defaults["OMP_NUM_THREADS"] = str(max(1, len(node.cpus) // node.ranks))
    if spec.resources.cpus_per_rank:
        defaults["OMP_NUM_THREADS"] = str(max(1, int(spec.resources.cpus_per_rank)))
    if device == "gpu":
        defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as nvidia-smi counts
    return defaults
