"""However a run ends, nothing of it is left, and nobody else's Ray is touched."""

import os
import pty
import signal
import subprocess

import pytest

from harness import PATIENCE, RayNode, each, is_alive, named, wait_until

# Each rank leaves a daemon behind, as careless scripts do.
CARELESS = """(setsid sleep 3600 &); echo step: 1
while [ ! -e end ]; do sleep 0.05; done; exit $((RANK_ID * $(cat end)))"""


@pytest.fixture(scope="module")
def bystander():
    with RayNode() as node:
        yield node


def start_careless(project, *options):
    job = project.start(project.spec(run=CARELESS, timeouts={"stop": 2}), "--run-dir", "run", *options)
    project.await_steps()
    return job


def end_with(project, code):
    project.write("end.draft", str(code)).rename(project.folder / "end")


@pytest.mark.parametrize(
    ("ending", "exit_code", "state"),
    [
        (lambda project, job: end_with(project, 0), 0, "succeeded"),
        (lambda project, job: end_with(project, 7), 7, "failed"),
        (lambda project, job: job.send_signal(signal.SIGINT), 130, "stopped"),
        (lambda project, job: job.terminate(), 143, "stopped"),
        (lambda project, job: job.kill(), -9, "lost"),
    ],
    ids=["success", "failure", "ctrl-c", "sigterm", "sigkill"],
)
def test_nothing_is_left(project, bystander, ending, exit_code, state):
    others = [*named("raylet", bystander.processes()), *named("gcs_server", bystander.processes())]
    job = start_careless(project)
    wait_until(
        lambda: any(
            "ranklaunch_worker.scheduler" in argv for argv in each("cmdline", project.processes()).values()
        ),
        "the scheduler runs",
    )
    ours = project.processes()
    assert {"raylet", "gcs_server", "sleep"} <= set(each("name", ours).values())

    ending(project, job)
    project.finish(job, exit_code)
    if state == "lost":
        wait_until(lambda: not project.processes(), "the orphans have left")
    assert [process for process in {*ours, *project.processes()} if is_alive(process)] == []
    assert list(project.temp.iterdir()) == []
    assert project.status("run")["state"] == state
    assert len(others) == 2
    assert all(map(is_alive, others))


def test_a_killed_driver_leaves_nothing_on_a_standing_cluster(project, bystander):
    project.env |= bystander.client_env
    job = start_careless(project, "--address", bystander.address)
    job.kill()
    wait_until(lambda: not project.processes(), "the ranks have left")
    end_with(project, 0)
    project.launch("resume", "run")
    assert project.status("run")["attempts"] == 2


@pytest.mark.in_process
def test_a_rank_that_ignores_the_stop_is_killed_at_the_limit(project):
    spec = project.spec(
        run="trap '' TERM; echo step: 1; sleep 3600", framework="none", timeouts={"stop": "1s"}
    )
    job = project.start(spec, "--run-dir", "run")
    project.await_steps()
    job.terminate()
    assert "killing rank 0-1: still running at timeouts.stop" in project.finish(job, 143)


def test_a_second_ctrl_c_ends_at_once(project):
    spec = project.spec(
        run="trap '' TERM; echo step: 1; sleep 3600", framework="none", timeouts={"stop": "1h"}
    )
    job = project.start(spec, "--run-dir", "run")
    project.await_steps()
    job.send_signal(signal.SIGINT)
    project.await_status(lambda _: "Ctrl-C again" in job.console.read_text())
    job.send_signal(signal.SIGINT)
    project.finish(job, 130)
    assert project.processes() == []


def test_ctrl_c_while_ray_starts(project):
    job = project.start(project.spec(run="sleep 3600"), "--run-dir", "run")
    project.await_status(lambda _: named("gcs_server", project.processes()))
    job.send_signal(signal.SIGINT)
    assert "Traceback" not in project.finish(job, 130)
    assert project.processes() == []


@pytest.mark.parametrize("what", ["terminal", "pipe"])
@pytest.mark.in_process
def test_the_job_outlives_what_it_prints_to(project, what):
    ours, theirs = pty.openpty() if what == "terminal" else os.pipe()
    command = "echo step: 1; while [ ! -e end ]; do sleep 0.05; done; echo the last words"
    spec = project.spec(run=command, framework="none")
    job = project.start(spec, "--run-dir", "run", stdout=theirs, stderr=theirs, start_new_session=True)
    os.close(theirs)
    project.await_steps()
    os.close(ours)
    os.killpg(job.pid, signal.SIGHUP)
    end_with(project, 0)
    project.finish(job)
    assert project.output(1, "run").endswith("the last words\n")


def test_a_detached_run_can_be_followed_inspected_and_stopped(project):
    spec = project.spec("stepper.py", run="python stepper.py; true", framework="none", ranks=3)
    run_id = project.launch(spec, "--detach").stdout.strip()
    project.await_steps(3, run=f"runs/{run_id}")
    follower = project.start("logs", run_id, "--follow", stdout=subprocess.PIPE)

    assert "<module> (" in project.launch("stacks").stdout
    assert "still running" in project.launch("resume", run_id, code=2).stderr
    project.launch("stop")

    status = project.status(run_id[:-2])
    assert (status["state"], status["exit_code"], status["cause"]) == ("stopped", 143, None)
    last_step = status["checkpoints"][-1]["step"]
    assert follower.communicate(timeout=PATIENCE)[0].count(f"left at step {last_step}\n".encode()) == 3
    assert "not live" in project.launch("stacks", code=1).stderr
