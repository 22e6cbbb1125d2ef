"""A torch script under ranklaunch, torchrun and Ray Train: the cold start, and going on after a killed rank.

All three use the Python of `scripts/setup-torch` for the ranks. Each trial waits for the first step, trains
ten, kills rank 1 and waits for the first step of the next attempt.
"""

from __future__ import annotations

import functools
import importlib.metadata
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.invocation import BIN, write_cpu_job
from benchmarks.launchers import FOREVER, Trial
from benchmarks.rows import Row, alternate

_TORCH = BIN.parent / "torch" / "bin"
_SCRIPT = ["train_torch.py", "marks", str(FOREVER)]
_RAY_TRAIN = """
import os, runpy, sys
import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

here, ranks, argv = os.getcwd(), int(sys.argv[1]), sys.argv[2:]

def train():
    os.chdir(here)
    sys.argv = argv
    runpy.run_path(argv[0])

ray.init("local", num_cpus=ranks, include_dashboard=False)
again = RunConfig(storage_path=here, failure_config=FailureConfig(max_failures=1))
TorchTrainer(train, scaling_config=ScalingConfig(num_workers=ranks), run_config=again).fit()
"""
Start = Callable[[Path, int], tuple[list[str], dict[str, str]]]


def measure(folder: Path, rounds: int) -> list[Row]:
    ray = f"ray[train]=={importlib.metadata.version('ray')}"
    subprocess.run([Path(__file__).parent.parent / "scripts/setup-torch", ray], check=True)
    rows = []
    for ranks in (2, 8):
        sides = (functools.partial(_trial, folder, ranks, start) for start in (_ours, _torchrun, _ray_train))
        ours, torchrun, ray_train = (list(zip(*side, strict=True)) for side in alternate(rounds, *sides))
        start, recovery = (
            f"torch: cold start, {ranks} ranks",
            f"torch: rank killed, to the next step, {ranks} ranks",
        )
        rows += [
            Row(start, "s", ours[0], "torchrun", torchrun[0], at_most=1.0 if ranks == 8 else None),
            Row("the same", "s", ours[0], "Ray Train", ray_train[0], at_most=0.3),
            Row(recovery, "s", ours[1], "torchrun", torchrun[1], at_most=0.5),
            Row("the same", "s", ours[1], "Ray Train", ray_train[1], at_most=0.25),
        ]
    return rows


def _ours(folder: Path, ranks: int) -> tuple[list[str], dict[str, str]]:
    fields = {"run": ["python", *_SCRIPT], "framework": "torch", "python": str(_TORCH / "python")}
    return write_cpu_job(folder, ranks, fields | {"retry": {"max": 1}}), {}


def _torchrun(folder: Path, ranks: int) -> tuple[list[str], dict[str, str]]:
    """With its agent's store, restarted ranks would read the addresses of the dead ones."""
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "--max-restarts=1"]
    return [str(_TORCH / "torchrun"), *options, *_SCRIPT], {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def _ray_train(folder: Path, ranks: int) -> tuple[list[str], dict[str, str]]:
    """Its Ray stays on loopback, reports nothing, and asks no cloud where it runs."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    env = {"HOME": str(folder), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    env |= {"RAY_USAGE_STATS_REPORT_URL": "", "RAY_TMPDIR": str(folder.parent)}
    return [str(_TORCH / "python"), "-c", _RAY_TRAIN, str(ranks), *_SCRIPT], env


def _trial(parent: Path, ranks: int, start: Start) -> tuple[float, float]:
    command, env = start(folder := Path(tempfile.mkdtemp(dir=parent)), ranks)
    trial = Trial(folder, command, ranks, env, _SCRIPT[0])
    try:
        started = trial.first_step() - trial.began
        trial.step_times(10)
        killed = trial.kill_rank(1)
        return started, trial.first_step(attempt=2) - killed
    finally:
        trial.kill_all()
