"""One command that a platform starts on each of two hosts, which have no sshd."""

import sys

import pytest
from network import RECIPE, Network

from harness import weights_of

pytestmark = pytest.mark.cluster


@pytest.fixture
def hosts():
    with Network() as network:
        yield [network.add_host(name) for name in "ab"]


def on_both(project, hosts, words, variables):
    """The second starts first. Returns their processes in the hosts' order."""
    started = []
    for index in (1, 0):
        project.prefix = hosts[index].prefix
        started.insert(0, project.start(*words, env=variables(str(index))))
    return started


def test_modelarts_variables_make_one_job_with_the_weights_of_a_local_run(project, hosts, on_one_host):
    def variables(index):
        return {"VC_WORKER_HOSTS": "a,b", "VC_TASK_INDEX": index, "MA_VJ_NAME": "job-1", "MA_NUM_HOSTS": "2"}

    first, second = on_both(project, hosts, [project.spec(**RECIPE)], variables)
    project.finish(first)
    assert "a drives the job" in project.finish(second)
    [run] = project.folder.glob("runs/*")
    status = project.status(run)
    assert ([row["host"] for row in status["ranks"]], weights_of(status)) == (
        ["a", "a", "b", "b"],
        on_one_host,
    )
    assert [host.processes() for host in hosts] == [[], []]


def test_any_schedulers_nodes_all_end_with_the_jobs_exit_code(project, hosts):
    def variables(index):
        own = {"LAUNCH_NODES": "a,b", "LAUNCH_NODE_RANK": index, "LAUNCH_JOIN_TOKEN": "some-random-text"}
        return own | {"RANK": index, "WORLD_SIZE": "2"}

    run = 'echo "token=$LAUNCH_JOIN_TOKEN preload=$LD_PRELOAD"; exit $((7 * RANK_ID))'
    spec = project.spec(ranks=1, run=run, framework="none", python=sys.executable)
    for process in on_both(project, hosts, [spec], variables):
        project.finish(process, 7)
    assert project.output(1) == "token= preload=\n"
