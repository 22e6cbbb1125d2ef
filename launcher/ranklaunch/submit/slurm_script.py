"""The batch script, and the environment that it is submitted with."""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping
from pathlib import Path

from ranklaunch.plan.cards import MASK_VARIABLE
from ranklaunch.spec.model import JobSpec

_SECONDS_TO_REQUEUE = 30
_CPUS_FOR_A_CARD = 4
_ABOUT_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_USERS_DEFAULTS = ("SBATCH_PARTITION", "SBATCH_ACCOUNT", "SBATCH_QOS", "SBATCH_RESERVATION")
_OF_AN_EARLIER_JOB = ("RAY_ADDRESS", "RANK_ID", "RANK_SIZE", "RANK", "WORLD_SIZE", *MASK_VARIABLE.values())


def batch_script(
    spec: JobSpec, nodes: int, run_id: str, folder: Path, log: Path, python: str, most_cpus: float = math.inf
) -> str:
    """`most_cpus` are those of the partition's smallest node."""
    resources, slurm = spec.resources, spec.slurm
    warning = math.ceil(slurm.warn_before or spec.timeouts.stop + _SECONDS_TO_REQUEUE)
    ranks = resources.ranks_on_each_node
    options: dict[str, str | None] = {
        "--job-name": run_id,
        "--nodes": str(nodes),
        "--ntasks-per-node": "1",
        "--output": str(log).replace("%", "%%"),
        "--chdir": str(folder),  # not the workdir, whose files could shadow our modules
        "--open-mode": "append",
        "--export": "ALL",
        "--requeue": None,
        "--signal": f"B:USR1@{min(warning, 65535)}",
    }
    named = {"--partition": slurm.partition, "--account": slurm.account, "--time": slurm.time}
    options |= {name: value for name, value in named.items() if value}
    if resources.cpus_per_rank:
        options["--cpus-per-task"] = str(math.ceil(resources.cpus_per_rank * ranks))
    elif not any(option.startswith(("--exclusive", "--cpus-per-", "--mincpus")) for option in slurm.options):
        each = _CPUS_FOR_A_CARD if resources.device in ("gpu", "ascend") else 1
        options["--cpus-per-task"] = str(min(each * ranks + 1, most_cpus))  # Slurm's default is one in all
    if spec.node_losses:
        options["--no-kill"] = None
    asks_for_cards = any(option.startswith(("--gres", "--gpus")) for option in slurm.options)
    if resources.device in ("gpu", "ascend") and not asks_for_cards:
        options["--gres"] = f"{'gpu' if resources.device == 'gpu' else 'npu'}:{ranks}"
    for option in slurm.options:
        name, equals, value = option.partition("=")
        options[name] = value if equals else None
    directives = [
        f"#SBATCH {name}" + ("" if value is None else f"={_quoted(value)}") for name, value in options.items()
    ]
    # `exec`, so that the warning reaches the driver; until that listens, it must not kill it.
    command = shlex.join([python, "-m", "ranklaunch.cli.in_slurm", str(folder)])
    return "\n".join(["#!/bin/bash", *directives, "trap '' USR1", f"exec {command}"])


def submission_environment(env: Mapping[str, str], spec: JobSpec) -> dict[str, str]:
    """Variables beat a script's directives, and those of an earlier allocation would mislead `srun`."""
    overruled = {f"SBATCH_{name.upper()}" for name in ("partition", "account") if getattr(spec.slurm, name)}
    overruled |= {f"SBATCH_{option.lstrip('-').partition('=')[0].upper()}" for option in spec.slurm.options}
    kept = {*_ABOUT_THE_CLUSTER, *_USERS_DEFAULTS} - overruled
    return {
        name: value
        for name, value in env.items()
        if name in kept or not (name.startswith(("SLURM", "SBATCH_", "SRUN_")) or name in _OF_AN_EARLIER_JOB)
    }


def _quoted(value: str) -> str:
    if shlex.quote(value) == value:
        return value
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
