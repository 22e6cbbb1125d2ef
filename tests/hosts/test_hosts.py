"""Jobs on two hosts that share no folder. The second's Ray environment has nothing else in it."""

import contextlib
import fcntl
import json
import signal
import time

import psutil
import pytest
from network import RECIPE, TWO_BY_TWO, Network

from guides import follow
from harness import BIN, each, named, wait_until, weights_of
from pseudo_terminal import Terminal
from ranklaunch.cluster.private import HOST_LEASE_SECONDS
from venvs import venv_with
from views.written_run import WrittenRun

pytestmark = pytest.mark.cluster


class Pair:
    """Hosts a and b. The driver runs on a."""

    def __init__(self, project, network, ray_python):
        self.project, self.network, self.ray_python = project, network, ray_python
        self.a = network.add_host("a")
        self.b = network.add_host("b", hidden=[project.folder, project.temp])
        project.prefix = self.a.prefix
        project.env["LAUNCH_SSH"] = network.ssh
        self.nodes = contextlib.ExitStack()

    def over_ssh(self):
        self.b.start_sshd()
        return "--hosts", "a,b", "--hosts-python", self.ray_python

    def on_a_cluster(self, *options):
        head = self.nodes.enter_context(self.a.ray_node(*options))
        self.nodes.enter_context(self.b.ray_node(*options, head=head, python=self.ray_python))
        self.project.env |= head.client_env
        return "--address", head.address

    def job_processes(self):
        """On either host, those that belong to a job rather than to a standing Ray."""
        found = []
        for process in (*self.a.processes(), *self.b.processes()):
            with contextlib.suppress(psutil.Error):
                if any(
                    word in " ".join(process.cmdline())
                    for word in ("ranklaunch", "RankActor", "AgentActor", "stepper")
                ):
                    found.append(process)
        return found


STOPS_ON_RANK_ONE = """
import os, sys
weights = open(sys.argv[1]).read()
print("step: 1", flush=True)
if os.environ["RANK_ID"] == "1":
    breakpoint()
print("went on")
"""


@pytest.fixture
def pair(project, ray_python):
    with Network() as network:
        made = Pair(project, network, ray_python)
        with made.nodes:
            yield made


def hosts_of(status):
    return [row["host"] for row in status["ranks"]]


def test_two_hosts_on_a_cluster_end_with_the_weights_of_one(project, pair, on_one_host):
    project.launch(project.spec(**RECIPE, **TWO_BY_TWO), *pair.on_a_cluster())
    status = project.status()
    assert (hosts_of(status), status["replicas"]) == (["a", "a", "b", "b"], "identical")
    assert weights_of(status) == on_one_host


def test_two_hosts_over_ssh_end_with_the_weights_of_one(project, pair, on_one_host, tmp_path_factory):
    """Their Pythons differ in the patch number."""
    other = venv_with("ray", tmp_path_factory.mktemp("patch"), BIN.parent / "other-patch/bin/python")
    pair.ray_python = other / "bin/python"
    job = project.start(project.spec(**RECIPE, **TWO_BY_TWO), *pair.over_ssh(), "--run-dir", "run")
    project.await_steps()
    everything = [*pair.a.processes(), *pair.b.processes()]
    [token] = {process.environ()["RAY_AUTH_TOKEN"] for process in named("raylet", everything)}
    assert not any(token in " ".join(argv) for argv in each("cmdline", everything).values())
    console = project.finish(job)

    status = project.status("run")
    assert hosts_of(status) == ["a", "a", "b", "b"]
    assert weights_of(status) == on_one_host
    stored = b"".join(path.read_bytes() for path in (project.folder / "run").rglob("*") if path.is_file())
    assert token not in console + stored.decode(errors="replace")
    wait_until(lambda: not pair.b.processes(), "sshd has closed the connection")
    assert pair.a.processes() == []
    assert pair.b.run(f"ls -A {pair.b.scratch}") == ""


def test_a_stalled_run_folder_costs_no_node(project, pair):
    spec = project.spec("stepper.py", run="python stepper.py --every 999999", framework="none", ranks=1)
    job = project.start(spec, *pair.over_ssh(), "--run-dir", "run")
    project.await_steps()
    with open(project.folder / "run/metrics/attempt-1.jsonl") as metrics:

        def blocks_writers():
            with contextlib.suppress(BlockingIOError):  # the driver has it open just now
                return fcntl.fcntl(metrics, fcntl.F_SETLEASE, fcntl.F_RDLCK) == 0

        fcntl.fcntl(metrics, fcntl.F_SETSIG, signal.SIGURG)  # the kernel's default would end this process
        wait_until(blocks_writers, "the next `open` of the driver will wait")
        time.sleep(HOST_LEASE_SECONDS + 3)
        step = project.status("run")["step"]
    project.await_steps(step + 1000)
    project.launch("stop", "run")
    assert "lost" not in project.finish(job, 143)
    steps = [point["step"] for point in project.metrics("loss", "run") if point["rank"] == 1]
    assert steps == list(range(1, len(steps) + 1))


def test_a_killed_host_is_brought_back_and_the_weights_are_the_same(project, pair, on_one_host):
    spec = project.spec(**RECIPE, **TWO_BY_TWO, retry={"node_losses": 1})
    job = project.start(spec, *pair.over_ssh(), "--run-dir", "run")
    project.await_steps(25)
    pair.b.kill_everything()
    console = project.finish(job)
    assert "node b (10.77.0.2) is lost" in console
    assert "attempt 2: starting rank 0-3 from the checkpoint of step" in console
    assert weights_of(project.status("run")) == on_one_host
    wait_until(lambda: not pair.b.processes(), "sshd has closed the connection")
    assert pair.a.processes() == []


def test_a_cut_off_host_ends_its_ranks_and_the_job_goes_on_once_it_is_back(project, pair, on_one_host):
    spec = project.spec(**RECIPE, **TWO_BY_TWO, retry={"node_losses": 1})
    job = project.start(spec, *pair.on_a_cluster(), "--run-dir", "run")
    ranks = [psutil.Process(row["pid"]) for row in project.await_steps(25)["ranks"]]
    pair.b.set_link("down")
    project.await_status(lambda _: "for a replacement node" in job.console.read_text())
    wait_until(lambda: not any(rank.is_running() for rank in ranks), "both sides have ended their ranks")
    pair.b.set_link("up")
    assert "node b (10.77.0.2) is lost: it fell silent" in project.finish(job)
    assert weights_of(project.status("run")) == on_one_host
    wait_until(lambda: not pair.job_processes(), "the actors have left")


def stepper(project, **fields):
    resources = {"nodes": 2, **fields.pop("resources", {})}
    return project.spec(
        "stepper.py", run="python stepper.py", framework="none", resources=resources, **fields
    )


def test_with_min_nodes_it_goes_on_alone_and_the_cut_off_side_takes_ray_down(project, pair):
    spec = stepper(project, resources={"min_nodes": 1}, retry={"node_losses": 1})
    job = project.start(spec, *pair.over_ssh(), "--run-dir", "run")
    project.await_steps(12)
    pair.b.set_link("down")
    assert hosts_of(project.await_status(lambda status: len(status["ranks"]) == 2)) == ["a", "a"]
    project.await_steps(attempt=2)
    wait_until(lambda: set(each("name", pair.b.processes()).values()) <= {"sshd"}, "b has taken Ray down")
    job.terminate()
    assert "The global batch shrinks to 50%" in project.finish(job, 143)
    assert "resumed step" in project.output(1, "run")
    assert pair.a.processes() == []


def test_a_remote_raylets_death_and_an_edit_leave_one_code_on_all_nodes_and_every_output(project, pair):
    script = (
        "echo {0} | tee $LAUNCH_OUTPUT_DIR/own-$LAUNCH_ATTEMPT > made-$LAUNCH_ATTEMPT.txt; echo step: 1\n"
    )
    script += "while [ $LAUNCH_ATTEMPT != 3 ]; do sleep 0.05; done"
    project.write("work.sh", script.format("old"))
    spec = project.spec(
        run="sh work.sh", framework="none", ranks=1, outputs="made-*", retry={"max": 2, "backoff": 0}
    )
    job = project.start(spec, *pair.over_ssh(), "--run-dir", "run")
    project.await_steps()
    named("raylet", pair.b.processes())[0].kill()
    project.await_status(lambda _: "attempt 2: starting" in job.console.read_text())
    rank = psutil.Process(project.await_steps(attempt=2)["ranks"][0]["pid"])
    project.write("draft", script.format("new")).rename(project.folder / "work.sh")
    rank.kill()
    console = project.finish(job)
    assert "Ray's raylet on b died" in console and "attempt 3 runs the new one: work.sh" in console
    collected = {path.name: path.read_text() for path in (project.folder / "run/outputs/rank-1").iterdir()}
    versions = {1: "old\n", 2: "old\n", 3: "new\n"}
    assert collected == {name.format(n): versions[n] for name in ("own-{}", "made-{}.txt") for n in versions}
    wait_until(lambda: not pair.b.processes(), "sshd has closed the connection")
    assert pair.b.run(f"ls -A {pair.b.scratch}") == ""


def test_a_lost_node_has_a_budget_of_its_own(project, pair):
    job = project.start(stepper(project, retry={"max": 3}), *pair.on_a_cluster(), "--run-dir", "run")
    project.await_steps(12)
    pair.b.kill_everything()
    project.finish(job, 1)
    status = project.status("run")
    assert (status["cause"]["kind"], status["cause"]["host"], status["attempts"]) == ("node_lost", "b", 1)
    wait_until(lambda: not pair.job_processes(), "the actors have left")


def test_a_killed_driver_takes_the_private_ray_with_it(project, pair):
    job = project.start(stepper(project), *pair.over_ssh(), "--run-dir", "run")
    project.await_steps()
    job.kill()
    job.wait()
    wait_until(lambda: not pair.a.processes() and not pair.b.processes(), "nothing is left on either host")
    assert pair.b.run(f"ls -A {pair.b.scratch}") == ""


def test_made_up_npus_get_one_table_and_the_shipped_workdir(project, pair):
    conf = f"{pair.a.scratch}/hccn.conf"  # the same path, and another file on each host
    for number, host in enumerate((pair.a, pair.b)):
        lines = "".join(f"address_{card}=192.0.2.{10 * number + card + 1}\n" for card in range(2))
        host.run(f"echo '{lines}' > {conf}")
    for name, text in {
        ".gitignore": "*.log\nconsole*\n",
        "big.log": "",
        "lib/net.py": "",
        ".git/HEAD": "",
    }.items():
        project.write(name, text)
    spec = project.spec(
        "show_environment.py", run="python show_environment.py", ascend={"hccn_conf": conf}, **TWO_BY_TWO
    )
    project.launch(spec, *pair.on_a_cluster('--resources={"NPU": 2}'))

    seen = [json.loads(project.output(rank).splitlines()[0]) for rank in range(4)]
    table = seen[0]["table"]
    entries = [
        (server["server_id"], device) for server in table["server_list"] for device in server["device"]
    ]
    assert [device["device_ip"] for _, device in entries] == [
        "192.0.2.1",
        "192.0.2.2",
        "192.0.2.11",
        "192.0.2.12",
    ]
    for one, (server_id, device) in zip(seen, entries, strict=True):
        env = one["env"]
        assert one["table"] == table
        assert server_id == {"a": pair.a, "b": pair.b}[one["host"]].address
        assert (env["RANK_ID"], env["RANK_SIZE"], env["MS_SCHED_HOST"]) == (
            device["rank_id"],
            "4",
            pair.a.address,
        )
        assert env["ASCEND_RT_VISIBLE_DEVICES"].split(",")[int(env["DEVICE_ID"])] == device["device_id"]
    assert seen[3]["files"] == [".gitignore", "job.yaml", "lib/net.py", "show_environment.py"]


def test_an_unreachable_host_and_a_wrong_ray_are_named_before_anything_starts(project, pair, tmp_path):
    pair.network.add_host("c")  # with no sshd
    pair.b.start_sshd()
    old = tmp_path / "it's $(old)"
    (old / "ray").mkdir(parents=True)
    (old / "ray-2.9.0.dist-info").mkdir()
    (old / "ray-2.9.0.dist-info" / "METADATA").write_text("Name: ray\nVersion: 2.9.0\n")
    python = old / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH=$(dirname "$0") exec {pair.ray_python} "$@"\n')
    python.chmod(0o755)
    done = project.launch(stepper(project), "--hosts", "b,c", "--hosts-python", python, code=1)
    assert "b has Ray 2.9.0" in done.stderr
    assert "cannot use c: ssh: connect to host 10.77.0.3 port 22" in done.stderr
    assert project.status()["ranks"] == []


def test_the_guide_to_several_nodes(project, pair):
    pair.over_ssh()
    report = follow("nodes", project)[0]
    for expected in ("a (10.77.0.1)", "b (10.77.0.2)", "2 rank(s) on cpu got the right sum"):
        assert expected in report
    assert [report.count(f" {topic} ") for topic in ("Python", "MindSpore", "disk", "clock")] == [2] * 4
    assert [row["host"] for row in project.status()["ranks"]] == ["a", "b"]


def test_the_doctor_names_each_node_that_lacks_the_framework(project, pair):
    hosts = pair.over_ssh()
    report = project.launch("doctor", project.spec(run="true", python=str(hosts[-1])), *hosts, code=1).stdout
    assert report.count("No module named 'mindspore'") == 2
    assert "remedy: Choose an environment that has it" in report


def test_a_later_stage_is_debugged_on_the_second_node_and_then_finishes(project, pair):
    first = WrittenRun(project.folder.parent / "first")
    first.checkpoint(7, {"model.ckpt": b"pretrained"})
    first.end()
    project.write("train.py", STOPS_ON_RANK_ONE)
    run = "python train.py ${after.file}"
    spec = project.spec(run=run, framework="none", ranks=1, timeouts={"step": "2s"}, retry={"max": 0})
    job = project.start(spec, "--after", first.path, *pair.over_ssh(), "--run-dir", "run")
    assert project.await_status(lambda status: status.get("debugging") == [1])["ranks"][1]["host"] == "b"
    time.sleep(3)  # past the hang limit
    assert "rank 1 in breakpoint()" in project.launch("status", "run").stdout
    with Terminal() as terminal:
        debugger = terminal.start(project, "debug", "run")
        terminal.showing("(Pdb)")
        terminal.type("p weights.upper()\n")
        terminal.showing("'PRETRAINED'")
        terminal.type("c\n")
        terminal.showing("rank 1 goes on")
        project.finish(debugger)
    assert "rank 1 waits in breakpoint(): attach with `launch debug" in project.finish(job)
    assert project.output(1, "run").endswith("went on\n")
