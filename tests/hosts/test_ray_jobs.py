"""Ray Jobs from a laptop that shares nothing with the cluster but its HTTP address."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from network import RECIPE, TWO_BY_TWO, Network

from harness import PATIENCE, Project, wait_until, weights_of

pytestmark = pytest.mark.cluster
# scripts/test makes it: ray[default] and the driver's dependencies, but neither ranklaunch nor MindSpore.
HEAD_PYTHON = Path(sys.prefix) / "ray-head" / "bin" / "python"
SECRET = "s3cr3t-value"


class Site:
    def __init__(self, network, projects):
        self.head, self.worker = (network.add_host(name, hidden=[projects]) for name in "ab")
        self.laptop = network.add_host("c")
        self.address = f"http://{self.head.address}:8265"
        self.projects = projects

    def jobs(self, project):
        """Those that are runs, not the short ones behind a handle's commands."""
        jobs = [job for job in json.loads(self.http(project, "GET", "/api/jobs/")) if job["submission_id"]]
        questions = [job for job in jobs if job["submission_id"].startswith("ranklaunch-ask-")]
        assert "FAILED" not in {job["status"] for job in questions}
        return [job for job in jobs if job not in questions]

    def http(self, project, method, path, body=None):
        program = (
            "import os, sys, urllib.request as r; headers = {'Authorization': 'Bearer ' + "
            "os.environ['RAY_AUTH_TOKEN']};print(r.urlopen(r.Request(sys.argv[2], sys.stdin.buffer.read() "
            "or None, headers, method=sys.argv[1])).read().decode())"
        )
        command = [*self.laptop.prefix, sys.executable, "-c", program, method, self.address + path]
        text = json.dumps(body) if body else ""
        return subprocess.run(
            command, env=project.env, input=text, capture_output=True, text=True, check=True
        ).stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory, ray_python):
    with Network() as network:
        made = Site(network, tmp_path_factory.mktemp("laptop"))
        options = ("--include-dashboard=true", "--dashboard-host=0.0.0.0")
        with (
            made.head.ray_node(*options, python=HEAD_PYTHON) as head,
            made.worker.ray_node(head=head, python=ray_python),
        ):
            made.token = head.client_env["RAY_AUTH_TOKEN"]
            yield made


@pytest.fixture
def project(site, request):
    made = Project(site.projects / request.node.name[:40])
    made.prefix = site.laptop.prefix
    made.env["RAY_AUTH_TOKEN"] = site.token
    yield made
    made.close()


def handle_of(done):
    return done.stdout.splitlines()[-1]


def stepper(project, **fields):
    fields = {"params": {"steps": 10**6}, "resources": {"nodes": 2}, **fields}
    run = "python stepper.py --steps ${params.steps} --every 50"
    return project.spec("stepper.py", ranks=1, run=run, framework="none", **fields)


def test_a_two_host_job_ends_with_the_weights_of_a_local_run(project, site, on_one_host):
    spec = project.spec(**RECIPE, **TWO_BY_TWO, python=sys.executable)
    done = project.launch("submit", spec, "--to", site.address, "--wait")
    assert "checkpoint of step 150 is stored" in done.stderr
    project.launch("pull", handle_of(done), "pulled")
    status = project.status("pulled")
    assert [row["host"] for row in status["ranks"]] == ["a", "a", "b", "b"]
    assert weights_of(status) == on_one_host


def test_a_job_is_followed_stopped_resumed_and_pulled_by_its_handle(project, site):
    handle = handle_of(
        project.launch("submit", stepper(project, env={"API_TOKEN": SECRET}), "--to", site.address)
    )
    run_id = handle.rpartition("/")[2]
    elsewhere = {"LAUNCH_RUNS_DIR": str(project.folder / "knows-nothing")}
    follower = project.start("logs", handle, "--follow", env=elsewhere)
    wait_until(lambda: project.status(handle)["checkpoints"], "it has saved")
    assert [(run["handle"], run["state"]) for run in json.loads(project.launch("ls", "--json").stdout)] == [
        (handle, "running")
    ]

    site.laptop.run("ip address flush dev eth0")
    wait_until(lambda: "reattaching" in follower.console.read_text(), "the follower has lost its connection")
    site.laptop.run(f"ip address add {site.laptop.address}/24 dev eth0")
    project.launch("stop", handle, env=elsewhere)
    stopped = project.status(run_id)
    last_step = stopped["checkpoints"][-1]["step"]
    assert (stopped["state"], stopped["exit_code"]) == ("stopped", 143)
    assert project.finish(follower).count(f"left at step {last_step}\n") == 2

    assert "Export API_TOKEN" in project.launch("resume", handle, code=2).stderr
    more = f"params.steps={last_step + 50}"
    resumed = project.launch("resume", handle, "--set", more, env=elsewhere | {"API_TOKEN": SECRET})
    assert f"resumed step {last_step}" in resumed.stderr
    assert project.metrics("loss", handle)[-1]["step"] == last_step + 50

    project.launch("pull", handle, "pulled", env=elsewhere)
    assert (project.status("pulled")["state"], project.status("pulled")["attempts"]) == ("succeeded", 2)
    assert project.output(1, "pulled") == project.output(1, handle)
    assert Path(project.launch("checkpoint", "pulled").stdout.strip(), "state.json").exists()
    assert not any(
        SECRET.encode() in path.read_bytes()
        for path in (project.folder / "pulled").rglob("*")
        if path.is_file()
    )
    assert len([job for job in site.jobs(project) if job["submission_id"].startswith(run_id)]) == 2


def test_rays_own_stop_leaves_time_for_a_slow_checkpoint(project, site):
    program = """
import time, ranklaunch_worker as job
step = 0
while not job.should_stop():
    step += 1; job.report(step); time.sleep(0.1)
with job.checkpoint(step) as folder:
    time.sleep(5); (folder / "weights").write_text("whole")
"""
    spec = project.spec(ranks=1, run=["python", "-c", program], framework="none")
    handle = handle_of(project.launch("submit", spec, "--to", site.address))
    wait_until(lambda: project.status(handle)["step"], "it trains")
    site.http(project, "POST", f"/api/jobs/{handle.rpartition('/')[2]}/stop")
    status = wait_until(
        lambda: (status := project.status(handle))["state"] != "running" and status, "it ends"
    )
    assert (status["state"], len(status["checkpoints"])) == ("stopped", 1)


def test_waiting_returns_the_jobs_own_exit_code(project, site):
    done = project.launch(
        "submit",
        project.spec(ranks=1, run="exit 7", framework="none"),
        "--to",
        site.address,
        "--wait",
        code=7,
    )
    assert handle_of(done).startswith(site.address)
    assert "exited with code 7" in done.stderr


def test_refusals_are_one_message_and_submit_nothing(project, site):
    spec, before = project.spec(run="true"), len(site.jobs(project))
    for to, env, more, code, words in (
        (f"http://{site.head.address}:1", {}, (), 1, "cannot reach"),
        (site.address, {"RAY_AUTH_TOKEN": "wrong"}, (), 1, "refused the token"),
        (
            site.address,
            {},
            ("--set", "storage=s3://bucket/runs"),
            2,
            "on the head: s3://bucket/runs needs the package s3fs",
        ),
    ):
        done = project.launch("submit", spec, "--to", to, *more, env=env, code=code)
        assert (done.stdout, len(done.stderr.splitlines())) == ("", 1)
        assert words in done.stderr
    assert project.launch("ls", "--json").stdout == "[]\n"
    assert len(site.jobs(project)) == before


def test_a_rayjobs_entrypoint_and_handle_work_on_a_real_ray(project, site):
    """There is no Kubernetes here: the test plays the operator, and kubectl is a stand-in."""
    cluster = project.folder / "cluster"
    cluster.mkdir()
    token = base64.b64encode(site.token.encode()).decode()
    kubectl = f"""#!/bin/sh
case "$*" in
  *apply*jsonpath*) cat > {cluster}/rayjob.yaml; echo '{{}}' > {cluster}/status.json; printf some-uid;;
  *apply*) cat > {cluster}/secret.json;;
  *"get rayjob"*) cat {cluster}/status.json;;
  *"get secret"*) printf {token};;
  *port-forward*) echo "Forwarding from {site.head.address}:8265 -> 8265"; exec sleep {PATIENCE};;
esac
"""
    project.write("bin/kubectl", kubectl).chmod(0o755)
    project.env |= {"PATH": f"{project.folder}/bin:{project.env['PATH']}"}
    resources = {"nodes": 2, "device": "cpu"}
    spec = stepper(
        project,
        params={"steps": 50},
        resources=resources,
        kubernetes={"image": "x"},
        env={"API_TOKEN": SECRET},
    )
    handle = handle_of(project.launch("submit", spec, "--to", "k8s"))
    assert project.status(handle)["state"] == "pending"

    job = yaml.safe_load((cluster / "rayjob.yaml").read_text())["spec"]
    data = json.loads((cluster / "secret.json").read_text())["data"]
    mounted = f"{site.head.scratch}/package.zip"
    subprocess.run(
        [*site.head.prefix, "tee", mounted],
        input=base64.b64decode(data["package.zip"]),
        stdout=subprocess.DEVNULL,
        check=True,
    )
    runtime_env = yaml.safe_load(job["runtimeEnvYAML"])
    runtime_env["env_vars"]["API_TOKEN"] = base64.b64decode(data["API_TOKEN"]).decode()
    entrypoint = job["entrypoint"].replace("/ranklaunch/package.zip", mounted)
    site.http(
        project,
        "POST",
        "/api/jobs/",
        {"submission_id": job["jobId"], "entrypoint": entrypoint, "runtime_env": runtime_env},
    )
    (cluster / "status.json").write_text(
        json.dumps({"status": {"jobDeploymentStatus": "Running", "rayClusterName": "c"}})
    )

    assert (
        project.launch("logs", handle, "--follow", env={"RAY_AUTH_TOKEN": ""}).stdout.count("left at step 50")
        == 2
    )
    assert project.status(handle)["state"] == "succeeded"
