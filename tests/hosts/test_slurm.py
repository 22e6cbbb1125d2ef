"""Real Slurm on two hosts. The first is also the login node."""

import json

import psutil
import pytest
from network import RECIPE, TWO_BY_TWO, Network
from slurm_hosts import Slurm

from guides import follow
from harness import each, wait_until, weights_of

pytestmark = pytest.mark.cluster
STALE = {
    "SLURM_JOB_ID": "999",
    "SLURM_NTASKS": "64",
    "SLURM_MEM_PER_NODE": "9999999",
    "SBATCH_PARTITION": "gone",
}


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
    spec = login.spec(**RECIPE, **TWO_BY_TWO, slurm={"partition": "main", "time": "30m"}, retry={"max": 1})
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


def test_the_guide_to_slurm_and_kubernetes(login):
    follow("clusters", login)
    assert [row["host"] for row in login.status()["ranks"]] == ["a", "b"]


def test_a_job_whose_driver_is_killed_ends_by_itself_with_the_weights_of_a_local_run(
    login, slurm, on_one_host
):
    spec = login.spec(**RECIPE, **TWO_BY_TWO, retry={"max": 1}, notify='echo "$LAUNCH_EVENT" >>told')
    waiting = login.start("submit", spec, "--to", "slurm", "--wait")
    [run] = wait_until(lambda: list(login.folder.glob("runs/*")), "it is submitted")
    psutil.Process(login.await_steps(25, run=run)["driver"]["pid"]).kill()
    assert "attempt 1 failed: the driver was killed" in login.finish(waiting)
    status = login.status(f"slurm://{run}")
    assert (status["attempts"], status["restarts"], weights_of(status)) == (
        2,
        {"driver_lost": 1},
        on_one_host,
    )
    wait_until(lambda: slurm.tool("squeue -h") == "", "the job has left the queue")
    assert (login.folder / "told").read_text() == "restart\nsucceeded\n"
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
