"""A script that is submitted to Slurm with a spare node, and meets what weeks may bring. Nobody helps it."""

import contextlib
import random
import sys

import psutil
from network import Network
from slurm_hosts import Slurm
from strikes import events_of
from struck_jobs import take_weights, under_msrun

from harness import wait_until

FAULTS = ("bad node", "NaN", "kill driver", "lose node")
_CAUSES = {
    "bad node": ["signal"] * 2,
    "NaN": ["nan"],
    "kill driver": ["driver_lost"],
    "lose node": ["node_lost"],
}


def survive(project, seed, is_loop):
    """Yields a line for each fault, once the job has trained on."""
    script = ["augmented.py", "--epochs", "40", *["--loop"] * is_loop]
    poison = project.folder / "poison"
    spec = project.spec(
        script[0],
        file="unattended.yaml",
        ranks=1,
        run=[
            "python",
            *script,
            "--pause",
            "0.1",
            "--poison",
            str(poison),
            "--weights",
            f"{project.folder}/weights",
        ],
        python=sys.executable,
        resources={"nodes": 2, "spare_nodes": 1},
        retry={"max": 3, "node_losses": 1, "on_nan": "replay"},
        checkpoints={"every": 8},
    )
    under_msrun(project, script)
    expected = take_weights(project)
    with Network() as network, _logged_in(project, Slurm(network, project.folder, "abc")) as slurm:
        job = _SubmittedJob(project, slurm, spec, poison)
        faults = random.Random(seed).sample(FAULTS, len(FAULTS))
        for fault in faults:
            yield job.survive(fault)
        project.finish(job.waiting)
    assert take_weights(project) == expected, "the end differs from the run under msrun"


@contextlib.contextmanager
def _logged_in(project, slurm):
    before, project.prefix = project.env, slurm.a.prefix
    project.env = before | slurm.env | {"LAUNCH_RUNS_DIR": str(project.folder / "submitted")}
    try:
        yield slurm
    finally:
        project.env, project.prefix = before, []


class _SubmittedJob:
    def __init__(self, project, slurm, spec, poison):
        self._project, self._slurm, self._poison = project, slurm, poison
        earlier = set(project.folder.glob("submitted/*"))
        self.waiting = project.start("submit", spec, "--to", "slurm", "--wait")
        [self._run] = wait_until(lambda: set(project.folder.glob("submitted/*")) - earlier, "it is submitted")
        self._status = project.await_steps(20, run=self._run)

    def survive(self, fault):
        host, seen = self._status["ranks"][1]["host"], len(self._causes())
        for _ in _CAUSES[fault]:
            self._strike(fault, host)
            self._status = self._trains_again()
        assert self._causes()[seen:] == _CAUSES[fault], self._causes()
        hosts = [row["host"] for row in self._status["ranks"]]
        if fault == "bad node":
            assert host not in hosts and [node["host"] for node in self._status["excluded_nodes"]] == [host]
        return f"{fault:<20}rank 1 was on {host}; it goes on at {' and '.join(hosts)}"

    def _strike(self, fault, host):
        if fault == "NaN":
            self._poison.touch()
        elif fault == "lose node":
            self._slurm.hosts[host].kill_everything(but=("slurmd", "slurmstepd"))
        else:
            victim = self._status["driver"] if fault == "kill driver" else self._status["ranks"][1]
            psutil.Process(victim["pid"]).kill()

    def _trains_again(self):
        attempt, step = self._status["attempts"] + 1, self._status["step"] + 20
        wait_until(
            lambda: any(e["kind"] == "attempt" and e["attempt"] == attempt for e in events_of(self._run)),
            "it goes on",
        )
        return self._project.await_steps(step, attempt, self._run)

    def _causes(self):
        return [event["cause"]["kind"] for event in events_of(self._run) if event["kind"] == "restart"]
