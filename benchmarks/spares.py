"""A node is lost and the spare takes its rank, beside a restart on the same nodes.

The three hosts are the tests' network namespaces, so this needs root and `scripts/setup-cluster-tests`.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.invocation import write_cpu_job
from benchmarks.launchers import FOREVER, Trial
from benchmarks.rows import Row, alternate

_TESTS = Path(__file__).parent.parent / "tests"


def measure(folder: Path, rounds: int) -> list[Row]:
    if os.geteuid():
        print("skipped: network namespaces need root", file=sys.stderr)
        return []
    sys.path[:0] = [str(_TESTS), str(_TESTS / "hosts")]
    lost, killed = alternate(rounds, lambda: _recovery(folder, True), lambda: _recovery(folder, False))
    beside = "a rank killed", [whole for whole, _ in killed]
    return [
        Row("node lost, to the first step with the spare", "s", [whole for whole, _ in lost], *beside),
        Row("the same, less the time to notice", "s", [a - b for a, b in lost], *beside, at_most=1.5),
    ]


def _recovery(parent: Path, loses_the_node: bool) -> tuple[float, float]:
    """The seconds to the next step, and those until the driver has called the node lost."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    fields = {"run": f"python train.py {folder}/marks {FOREVER}", "retry": {"max": 1}}
    launch = write_cpu_job(folder, 1, fields)
    with importlib.import_module("network").Network() as network:
        hosts = [network.add_host(name) for name in "abc"]
        for host in hosts[1:]:
            host.start_sshd()
        options = ["--hosts", "a,b,c", "--set", "resources.spare_nodes=1", "--run-dir", "run"]
        command = [*hosts[0].prefix, *launch, *options]
        trial = Trial(folder, command, 2, {"LAUNCH_SSH": network.ssh})
        try:
            trial.step_times(100)
            struck = time.time()
            if loses_the_node:
                hosts[1].kill_everything()
            else:
                trial.kill_rank(1)
            whole = trial.first_step(attempt=2) - struck
        finally:
            trial.kill_all()
    events = map(json.loads, (folder / "run/events.jsonl").read_text().splitlines())
    return whole, next(
        (event["time"] for event in events if "is lost" in event.get("text", "")), struck
    ) - struck
