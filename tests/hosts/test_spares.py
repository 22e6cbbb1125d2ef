"""Three hosts, of which the second is bad."""

import contextlib
import json
import sys
import threading

import psutil
import pytest
from network import RECIPE, Network

from harness import wait_until, weights_of

pytestmark = pytest.mark.cluster
WITH_A_SPARE = {"ranks": 2, "resources": {"spare_nodes": 1}}
IMPORTS_BUT_CANNOT_REDUCE = """
__version__ = "2.10.0"
def set_device(target): pass
"""


@pytest.fixture
def hosts(project):
    with Network() as network:
        made = [network.add_host("a"), *(network.add_host(n, [project.folder, project.temp]) for n in "bc")]
        project.prefix = made[0].prefix
        project.env["LAUNCH_SSH"] = network.ssh
        for host in made[1:]:
            host.start_sshd()
        yield made


@contextlib.contextmanager
def killing_the_ranks_on(project, host):
    """Each as soon as it has made a step."""
    done = threading.Event()

    def kill():
        while not done.wait(0.1):
            with contextlib.suppress(OSError, psutil.Error):
                for row in json.loads((project.folder / "run/status.json").read_text())["ranks"]:
                    if row["host"] == host and row["step"] and row["phase"] == "training":
                        psutil.Process(row["pid"]).kill()

    killer = threading.Thread(target=kill)
    killer.start()
    try:
        yield
    finally:
        done.set()
        killer.join()


def test_a_node_that_kills_its_ranks_is_replaced_and_the_weights_are_the_same(project, hosts, on_one_host):
    spec = project.spec(**RECIPE, **WITH_A_SPARE, retry={"max": 2})
    with killing_the_ranks_on(project, "b"):
        done = project.launch(spec, "--hosts", "a,b,c", "--hosts-python", sys.executable, "--run-dir", "run")
    status = project.status("run")
    assert ([row["host"] for row in status["ranks"]], weights_of(status)) == (
        ["a", "a", "c", "c"],
        on_one_host,
    )
    assert done.stderr.count("starting their actors") == 1
    shown = project.launch("status", "run").stdout
    assert "excluded   b: it was the cause twice in a row" in shown and "killed by SIGKILL" in shown
    project.launch("report", "run", "-o", "report.html")
    assert "<b>excluded</b> b: it was the cause" in (project.folder / "report.html").read_text()
    wait_until(lambda: not any(host.processes() for host in hosts), "nothing is left")


def test_a_lost_node_gives_way_to_the_spare_and_a_bug_that_follows_its_rank_excludes_none(project, hosts):
    project.write(
        "work.sh",
        'echo step: 1; while [ "$RANK_ID$LAUNCH_ATTEMPT" = 11 -o $RANK_ID = 0 ]; do sleep 0.1; done; exit 9',
    )
    fields = {"ranks": 1, "resources": {"spare_nodes": 1}, "retry": {"max": 3, "backoff": 0}}
    spec = project.spec(run="sh work.sh", framework="none", **fields)
    job = project.start(spec, "--hosts", "a,b,c", "--hosts-python", sys.executable, "--run-dir", "run")
    project.await_steps()
    hosts[1].kill_everything()
    console = project.finish(job, 9)
    until_the_restart = console.partition("attempt 2: starting")[0]
    assert "the spare c takes the place of b" in until_the_restart
    assert until_the_restart.count("starting their actors") == 1
    assert "node c is excluded" in console and "node c is no longer excluded" in console  # b had come back
    assert (project.status("run")["attempts"], project.status("run")["excluded_nodes"]) == (5, [])


def test_the_doctor_names_the_node_that_fails_in_both_its_pairs(project, hosts):
    project.write("bad/mindspore/__init__.py", IMPORTS_BUT_CANNOT_REDUCE)
    setup = '[ "$(hostname)" != b ] || export PYTHONPATH="$PWD/bad"'
    spec = project.spec(ranks=1, run="true", setup=setup)
    done = project.launch("doctor", spec, "--hosts", "a,b,c", "--hosts-python", sys.executable, code=1)
    [failure] = [line for line in done.stdout.splitlines() if "FAIL" in line]
    assert "an all-reduce failed" in failure
    assert (
        done.stdout.index("b (10.77.0.2)") < done.stdout.index(failure) < done.stdout.index("c (10.77.0.3)")
    )
