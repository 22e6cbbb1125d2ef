"""Real Slurm on two hosts. The first is also the login node."""

import json
import subprocess

import pytest
from network import RECIPE, TWO_BY_TWO, Network

from harness import clean_environment, each, wait_until, weights_of

pytestmark = pytest.mark.cluster
CONFIGURATION = """
ClusterName=test
SlurmctldHost=a({a.address})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/linear
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
MailProg=/bin/true
StateSaveLocation={a.scratch}/state
SlurmdSpoolDir={a.scratch}/spool
SlurmctldLogFile={logs}/controller.log
SlurmdLogFile={logs}/%n.log
NodeName=a NodeAddr={a.address} CPUs=2
NodeName=b NodeAddr={b.address} CPUs=2
PartitionName=main Nodes=a,b Default=YES
PartitionName=closed Nodes=a,b State=DOWN
"""
STALE = {
    "SLURM_JOB_ID": "999",
    "SLURM_NTASKS": "64",
    "SLURM_MEM_PER_NODE": "9999999",
    "SBATCH_PARTITION": "gone",
}


class Slurm:
    def __init__(self, network, folder):
        self.a, self.b = network.add_host("a"), network.add_host("b")
        (folder / "slurm.conf").write_text(CONFIGURATION.format(a=self.a, b=self.b, logs=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # unused, and needs no systemd to load
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}
        for host, daemon in ((self.a, "slurmctld"), (self.a, "slurmd"), (self.b, "slurmd")):
            subprocess.run(
                [*host.prefix, f"/usr/sbin/{daemon}"], env=clean_environment() | self.env, check=True
            )
        wait_until(lambda: self.tool("sinfo -h -p main -o '%D %t' || true") == "2 idle\n", "Slurm is up")

    def tool(self, command):
        return self.a.run(f"export SLURM_CONF={self.env['SLURM_CONF']}; {command}")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with Network() as network:
        yield Slurm(network, tmp_path_factory.mktemp("slurm"))


@pytest.fixture
def login(project, slurm):
    project.prefix = slurm.a.prefix
    project.env |= slurm.env
    return project


def test_a_two_host_job_saves_on_the_warning_is_requeued_and_ends_with_the_weights_of_a_local_run(
    login, slurm, on_one_host
):
    spec = login.spec(**RECIPE, **TWO_BY_TWO, slurm={"partition": "main", "time": "30m"})
    waiting = login.start("submit", spec, "--to", "slurm", "--wait", env=STALE)
    [run] = wait_until(lambda: list(login.folder.glob("runs/*")), "it is submitted")
    login.await_steps(25, run=run)
    slurm.tool(f"scancel --batch --signal=USR1 {login.status()['slurm_job']}")
    console = login.finish(waiting)

    status = login.status(f"slurm://{run}")
    assert (status["attempts"], [row["host"] for row in status["ranks"]]) == (2, ["a", "a", "b", "b"])
    last_step = max(point["step"] for point in login.metrics("loss") if point["attempt"] == 1)
    assert f"attempt 2: starting rank 0-3 from the checkpoint of step {last_step}\n" in console
    assert weights_of(status) == on_one_host
    wait_until(lambda: list(each("name", slurm.b.processes()).values()) == ["slurmd"], "nothing is left")


def test_a_job_is_stopped_in_the_queue_resumed_stopped_again_and_pulled(login, slurm):
    login.env["LAUNCH_RUNS_DIR"] = str(login.folder / 'it\'s 100% "odd" $(true)')
    run = 'echo "$API_TOKEN" > seen; python stepper.py'
    spec = login.spec(
        "stepper.py",
        run=run,
        framework="none",
        slurm={"partition": "closed"},
        env={"API_TOKEN": "s3cr3t-value"},
    )
    handle = login.launch("submit", spec, "--to", "slurm").stdout.splitlines()[-1]
    assert login.status(handle)["state"] == "pending"
    assert "s3cr3t" not in slurm.tool(f"scontrol write batch_script {login.status(handle)['slurm_job']} -")
    login.launch("stop", handle)
    assert login.status(handle)["state"] == "stopped"

    secret = {"API_TOKEN": "s3cr3t-value"}
    assert (
        "Slurm refused"
        in login.launch("resume", handle, "--set", "slurm.partition=gone", env=secret, code=1).stderr
    )
    login.launch("resume", handle, "--set", "slurm.partition=main", "--detach", env=secret)
    login.await_steps(3, run=handle.removeprefix("slurm://"))
    login.launch("stop")
    assert slurm.tool("squeue -h") == ""
    assert (login.folder / "seen").read_text() == "s3cr3t-value\n"
    assert [run["state"] for run in json.loads(login.launch("ls", "--json").stdout)] == ["stopped"]
    login.launch("pull", handle, "pulled")
    assert (
        login.status("pulled")["checkpoints"][-1]["step"] == login.status(handle)["checkpoints"][-1]["step"]
    )


def test_waiting_returns_the_jobs_own_exit_code(login):
    done = login.launch(
        "submit", login.spec(run="exit 7", framework="none"), "--to", "slurm", "--wait", code=7
    )
    assert "exited with code 7" in done.stderr


def test_a_refused_job_leaves_nothing(login):
    done = login.launch(
        "submit", login.spec(run="true", slurm={"partition": "gone"}), "--to", "slurm", code=1
    )
    assert done.stderr.count("\n") == 1
    assert "invalid partition" in done.stderr
    assert list((login.folder / "runs").iterdir()) == []
