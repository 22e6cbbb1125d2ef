"""What the batch script runs: the driver on the allocation, and a requeue if Slurm's warning stopped it."""

from __future__ import annotations

import os
import re
import socket
import sys
import time
from pathlib import Path

from ranklaunch.api import jobs
from ranklaunch.cli.run import show_and_run
from ranklaunch.cluster.interface import Target
from ranklaunch.errors import LaunchError
from ranklaunch.store.run import STALE_HEARTBEAT_SECONDS, RunFolder
from ranklaunch.submit import slurm
from ranklaunch.submit.tools import run_tool


def main(folder: Path) -> int:
    submitted = slurm.open_handle(f"slurm://{folder}", folder)
    run = RunFolder(folder)
    if submitted.remembered().get("stop_requested") or run.status()["state"] == "succeeded":
        return 0
    deadline = time.monotonic() + STALE_HEARTBEAT_SECONDS
    # A driver that died with its node looks live for a while.
    while run.is_live() and time.monotonic() < deadline:
        time.sleep(1)
    was_lost = run.stored_status()["state"] == "running"
    job = jobs.resumed_job(run, _allocation())
    job.is_submitted, job.follows_a_lost_driver = True, was_lost
    status = show_and_run(job)
    was_warned = status["state"] == "stopped" and status["preempted"]
    if was_warned and not submitted.remembered().get("stop_requested"):
        if submitted.is_worth_requeueing(job.spec.retry.without_progress):
            print("launch: requeueing, to go on in the next allocation", flush=True)
            run_tool(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]])
        else:
            print("launch: not requeued, since allocation after allocation ends without a new checkpoint")
    return int(status["exit_code"])


def _allocation() -> Target:
    hosts = run_tool(["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]]).split()
    others = [host for host in hosts if host != os.environ["SLURMD_NODENAME"]]
    return Target(hosts=hosts, srun_addresses={host: _address_of(host) for host in others})


def _address_of(node: str) -> str:
    named = re.search(r"\bNodeAddr=(\S+)", run_tool(["scontrol", "show", "node", node]))
    try:
        return socket.gethostbyname(named[1] if named else node)
    except OSError as error:
        raise LaunchError(
            f"cannot find the address of {node}: {error}. Check its NodeAddr in slurm.conf."
        ) from None


if __name__ == "__main__":
    try:
        sys.exit(main(Path(sys.argv[1])))
    except LaunchError as error:
        print(f"launch: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
