"""The command and the environment of each rank and of the scheduler."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ranklaunch.node.programs import TRAINER
from ranklaunch.plan.binding import Node, Plan, Rank
from ranklaunch.plan.cards import MASK_VARIABLE
from ranklaunch.spec.command import Command, build_command
from ranklaunch.spec.model import Device, JobSpec
from ranklaunch_worker import protocol

# Left over from another launcher, each of these would select another cluster, table or rank.
_STALE_PREFIXES = ("OMPI_", "PMIX_", "MS_SCHED_", "PADDLE_TRAINER", "PADDLE_GLOBAL_", "PADDLE_LOCAL_")
_STALE_NAMES = {
    *("MS_ROLE", "MS_NODE_ID", "MS_WORKER_NUM", "MS_SERVER_NUM", "MS_WORKER_IP", "MS_SIMULATION_LEVEL"),
    *("RANK_TABLE_FILE", "RANK_TABLE_FILE_V_1_0", "MINDSPORE_HCCL_CONFIG_PATH", "HELP_CLUSTER"),
    *("ASCEND_DEVICE_ID", "PADDLE_MASTER", "LAUNCH_CHECKPOINT", "RAY_AUTH_TOKEN"),
    *("PADDLE_NNODES", "PADDLE_RANK_IN_NODE", "PADDLE_CURRENT_ENDPOINT"),
    *("FLAGS_selected_gpus", "FLAGS_selected_npus"),
}
# MindSpore's own limits end a job whose rank merely lags 30 s. The launcher notices deaths and hangs.
_A_WEEK = "604800"
_PATIENCE = dict.fromkeys(("MS_TOPO_TIMEOUT", "MS_NODE_TIMEOUT", "MS_CPU_COMM_OP_TIMEOUT"), _A_WEEK)
# A rank learns that all have come, and later leaves, only at a heartbeat: by default every 3 to 5 s.
_QUICK_HEARTBEAT = dict.fromkeys(("MS_RETRY_INTERVAL_LOWER", "MS_RETRY_INTERVAL_UPPER"), "1")
_MOST_QUICK_RANKS = 128  # beyond, MindSpore itself slows its polling to spare the scheduler

# Clear of MindSpore's worker ports (8118-12213), Ray's (10002-19999) and the kernel's (32768-60999).
MEETING_PORTS = range(20000, 32768)
HCCL_PORTS = range(61000, 65504)
HCCL_PORT_COUNT = 32


@dataclass(frozen=True)
class Attempt:
    number: int
    ports: Sequence[int]  # the first is where the ranks meet; Paddle has one more for each local rank
    hccl_port: int | None = None
    checkpoint_dirs: Mapping[int, str] = field(default_factory=dict)  # by rank
    checkpoint_files: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    added: dict[str, str]  # on top of the node's scrubbed environment
    env: dict[str, str]


def port_count(spec: JobSpec, plan: Plan) -> int:
    if spec.framework == "paddle":
        return 1 + max(node.ranks for node in plan.nodes)
    return int(spec.framework == "mindspore")


def needs_scheduler(spec: JobSpec, plan: Plan) -> bool:
    # A script may call init() even when it is alone; a recipe does not.
    return spec.framework == "mindspore" and (spec.recipe is None or len(plan.ranks) > 1)


def table_path(node: Node) -> str:
    return f"{node.scratch}/rank_table.json"


def output_folder(node: Node, rank: int) -> str:
    return f"{node.scratch}/outputs/rank-{rank}"


def rank_launch(spec: JobSpec, plan: Plan, rank: Rank, attempt: Attempt) -> Launch:
    node = plan.nodes[rank.node]
    command = _command(spec, node, rank, attempt)
    keeps_checkpoints = rank.rank == 0 or spec.checkpoints.ranks == "all"
    values = {
        "RANK_ID": str(rank.rank),
        "RANK_SIZE": str(len(plan.ranks)),
        "DEVICE_ID": str(rank.device_id),
        "DEVICE_NUM": str(node.ranks),
        "LOCAL_RANK": str(rank.local_rank),
        "LAUNCH_ATTEMPT": str(attempt.number),
        "LAUNCH_DEVICE": plan.device,
        "LAUNCH_OUTPUT_DIR": output_folder(node, rank.rank),
        protocol.KEEPS_CHECKPOINTS_VARIABLE: str(int(keeps_checkpoints)),
        protocol.CHECK_REPLICAS_VARIABLE: str(int(spec.check_replicas and spec.recipe is None)),
        **command.variables,
    }
    if rank.rank in attempt.checkpoint_dirs:
        values["LAUNCH_CHECKPOINT"] = attempt.checkpoint_dirs[rank.rank]
    if plan.device != "cpu":
        values[MASK_VARIABLE[plan.device]] = ",".join(node.cards)
    if plan.table:
        values["RANK_TABLE_FILE"] = table_path(node)
    defaults = _tuning(spec, plan.device, node)
    if attempt.hccl_port:
        defaults["HCCL_IF_BASE_PORT"] = str(attempt.hccl_port)
    if spec.framework == "mindspore":
        values |= _mindspore(plan, node, attempt) | {"MS_ROLE": "MS_WORKER", "MS_NODE_ID": str(rank.rank)}
        defaults |= _PATIENCE
        if len(plan.ranks) <= _MOST_QUICK_RANKS and not _QUICK_HEARTBEAT.keys() & {*node.env, *spec.env}:
            defaults |= _QUICK_HEARTBEAT
    elif spec.framework == "paddle":
        values |= _paddle(plan, rank, attempt)
        defaults |= {"cpu": {"PADDLE_DISTRI_BACKEND": "gloo"}, "ascend": _PADDLE_ON_ASCEND}.get(
            plan.device, {}
        )
    return _launch(spec, node, command.argv, defaults, values, f"attempt-{attempt.number}-rank-{rank.rank}")


def scheduler_launch(spec: JobSpec, plan: Plan, attempt: Attempt) -> Launch:
    node = plan.nodes[0]
    values = _mindspore(plan, node, attempt) | {
        "MS_ROLE": "MS_SCHED",
        "RANK_ID": "0",
        "RANK_SIZE": str(len(plan.ranks)),
    }
    argv = [node.python, "-m", "ranklaunch_worker.scheduler"]
    return _launch(spec, node, argv, _PATIENCE, values, f"attempt-{attempt.number}-scheduler")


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
    return {
        name: env[name] for name in env if name not in _STALE_NAMES and not name.startswith(_STALE_PREFIXES)
    }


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


def _command(spec: JobSpec, node: Node, rank: Rank, attempt: Attempt) -> Command:
    values = {f"params.{name}": value for name, value in spec.params.items()}
    for name, source in spec.inputs.items():
        values[f"inputs.{name}"] = node.inputs.get(name) or (
            f"<copy of {source}>" if "://" in source else source
        )
    if spec.run is None:
        params = {
            name: build_command([value], values).argv[0] if isinstance(value, str) else value
            for name, value in spec.params.items()
        }
        return Command([node.python, "-m", TRAINER, str(spec.recipe), json.dumps(params)], {})
    values["checkpoint.dir"] = attempt.checkpoint_dirs.get(rank.rank, "")
    values["checkpoint.file"] = attempt.checkpoint_files.get(rank.rank, "")
    return build_command(spec.run, values)


def _tuning(spec: JobSpec, device: Device, node: Node) -> dict[str, str]:
    defaults = {}
    # Only recipes: these two can change the last bits, and a script must give what it gives under msrun.
    if device == "cpu" and spec.recipe:
        defaults["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # with AVX-512, oneDNN takes its slow reference convolution
        defaults["OMP_NUM_THREADS"] = str(max(1, len(node.cpus) // node.ranks))
    if spec.resources.cpus_per_rank:
        defaults["OMP_NUM_THREADS"] = str(max(1, int(spec.resources.cpus_per_rank)))
    if device == "gpu":
        defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as nvidia-smi counts
    return defaults


def _reachable(plan: Plan, node: Node) -> str:
    return node.address if len(plan.nodes) > 1 else "127.0.0.1"


def _mindspore(plan: Plan, node: Node, attempt: Attempt) -> dict[str, str]:
    values = {
        "MS_SCHED_HOST": _reachable(plan, plan.nodes[0]),
        "MS_SCHED_PORT": str(attempt.ports[0]),
        "MS_WORKER_NUM": str(len(plan.ranks)),
    }
    if ":" in _reachable(plan, node):
        values["MS_WORKER_IP"] = node.address  # MindSpore cannot find an IPv6 address by itself
    return values


_PADDLE_ON_ASCEND = {"PADDLE_DISTRI_BACKEND": "xccl", "PADDLE_XCCL_BACKEND": "npu"}


def _paddle(plan: Plan, rank: Rank, attempt: Attempt) -> dict[str, str]:
    endpoints = [
        f"{_reachable(plan, plan.nodes[peer.node])}:{attempt.ports[1 + peer.local_rank]}"
        for peer in plan.ranks
    ]
    values = {
        "PADDLE_MASTER": f"{_reachable(plan, plan.nodes[0])}:{attempt.ports[0]}",
        "PADDLE_NNODES": str(len(plan.nodes)),
        "PADDLE_LOCAL_SIZE": str(plan.nodes[rank.node].ranks),
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank.rank],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        **dict.fromkeys(("PADDLE_GLOBAL_SIZE", "PADDLE_TRAINERS_NUM"), str(len(plan.ranks))),
        **dict.fromkeys(("PADDLE_GLOBAL_RANK", "PADDLE_TRAINER_ID"), str(rank.rank)),
        **dict.fromkeys(("PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"), str(rank.local_rank)),
    }
    if plan.device != "cpu":
        values["FLAGS_selected_gpus" if plan.device == "gpu" else "FLAGS_selected_npus"] = str(rank.device_id)
    return values
