"""Whatever dies, the verdict is true and what the job made is not lost."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from harness import PATIENCE, each, named, wait_until

# Each attempt writes one file of its own, and one under a name that all use.
WRITER = """cd $LAUNCH_OUTPUT_DIR; echo $LAUNCH_ATTEMPT | tee from-$LAUNCH_ATTEMPT > latest; cd - > /dev/null
echo step: 1 loss: 1; while [ ! -e end-$LAUNCH_ATTEMPT ]; do sleep 0.05; done"""


def outputs(project, rank):
    return {
        path.name: path.read_text().strip()
        for path in (project.folder / f"run/outputs/rank-{rank}").iterdir()
    }


def of_attempts(last):
    earlier = {f"latest.before-attempt-{n + 1}": str(n) for n in range(1, last)}
    return {f"from-{n}": str(n) for n in range(1, last + 1)} | earlier | {"latest": str(last)}


def events(project, kind):
    lines = (project.folder / "run/events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["kind"] == kind]


def ray_hosts(project):
    return [
        process for process, argv in each("cmdline", project.processes()).items() if "ray_host" in str(argv)
    ]


@pytest.mark.in_process
def test_a_crash_behind_tee_restarts_with_the_edited_code_and_says_all_of_it(project):
    script = "import os, time\nprint('step: 1')\nwhile not os.path.exists('go'): time.sleep(0.05)\n"
    project.write("fit.py", script + "raise TypeError('\\n\\nshapes differ\\n' + 'the ' + 'body\\n')")
    spec = project.spec(
        run="rmdir absent\npython fit.py 2>&1 | tee log",
        setup="export HUB_TOKEN=$(echo t0ken | rev)-9; ls absent-$HUB_TOKEN; true",
        framework="none",
        ranks=1,
        retry={"max": 1},
        checkpoints={"watch": "*.ckpt"},
    )
    job = project.start(spec, "--run-dir", "run")
    project.await_status(lambda _: "`rmdir absent` failed with exit code 1" in job.console.read_text())
    project.write("fit.py", script)
    project.write("go", "")
    console = project.finish(job)

    [restart] = events(project, "restart")
    assert (restart["cause"]["message"], console.count("the body")) == ("TypeError: shapes differ", 1)
    assert "cannot access 'absent-<secret HUB_TOKEN>'" in console and "nek0t" not in console
    assert "the code has changed, and attempt 2 runs the new one: fit.py" in console
    [change] = events(project, "code")
    assert (
        change["changed"]["fit.py"]
        == json.loads((project.folder / "run/start.json").read_text())["code"]["fit.py"]
    )
    assert "there is no checkpoint to go on from" in console
    assert (
        console.count("checkpoints.watch (*.ckpt) matched no new file") == 1
    )  # of the attempt that succeeded


@pytest.mark.in_process
def test_the_rank_that_a_timed_out_peer_waited_for_is_named(project):
    program = """
import os, time, ranklaunch_worker as job
def load_batch(): job.report(1); time.sleep(3600)
if os.environ["RANK_ID"] == "0": load_batch()
while not os.path.exists("go"): job.report(2); time.sleep(0.05)
raise RuntimeError("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2, OpType=ALLREDUCE)")
"""
    job = project.start(project.spec(run=["python", "-c", program], framework="none"), "--run-dir", "run")
    project.await_steps()
    project.write("go", "")
    project.finish(job, 1)
    cause = project.status("run")["cause"]
    assert (cause["kind"], cause["rank"], cause["others"][0]["ranks"]) == ("hang", 0, [1])
    assert "load_batch" in (project.folder / "run/stacks/attempt-1-hang.json").read_text()


@pytest.mark.slow
def test_outputs_outlive_the_agent_an_actor_rays_own_processes_and_the_driver(project):
    job = project.start(
        project.spec(run=WRITER, framework="none", retry={"max": 9, "without_progress": 9, "backoff": 0}),
        "--run-dir",
        "run",
    )
    targets = [
        lambda rows: psutil.Process(rows[0]["agent_pid"]),
        lambda rows: psutil.Process(rows[1]["supervisor_pid"]),
        lambda rows: named("gcs_server", project.processes())[0],
        lambda rows: named("raylet", project.processes())[0],
        lambda rows: job,
    ]
    for attempt, target in enumerate(targets, 1):
        lines = project.folder / f"run/metrics/attempt-{attempt}.jsonl"
        wait_until(lambda: lines.exists() and lines.read_text().count("\n") == 2, "both have written")  # noqa: B023
        target(project.await_steps(attempt=attempt)["ranks"]).kill()
    assert "Traceback" not in project.finish(job, -9)
    kinds = [event["cause"]["kind"] for event in events(project, "restart")]
    assert kinds == ["actor_lost", "actor_lost", "ray_lost", "ray_lost"]
    log = (project.folder / "run/diagnostic.log").read_text()
    assert log.count("Ray on this machine: the end of gcs_server.out") == 2
    assert "driver: decided: restart in 0 s, for ray_lost" in log
    wait_until(lambda: not project.processes(), "nothing is left")
    [rescued] = project.temp.iterdir()
    assert str(rescued) in project.launch("status", "run").stdout

    project.write("end-6", "")
    project.launch("resume", "run")
    assert outputs(project, 0) == outputs(project, 1) == of_attempts(6)
    assert (list(project.temp.iterdir()), project.status("run")["rescue_folders"]) == ([], [])


@pytest.mark.in_process
def test_troubles_with_stacks_images_requests_and_the_mirror_neither_end_a_job_nor_keep_it_alive(project):
    program = "import time, ranklaunch_worker as job\nfor n in range(10**6): job.report(n, loss=1); "
    program += "job.report_image(n, 'a', [[0.5]]); time.sleep(0.1)"
    store = str(project.folder / "store")
    spec = project.spec(
        run=["python", "-c", program], framework="none", ranks=1, storage=store, timeouts={"stop": 1}
    )
    job = project.start(spec, "--run-dir", "run")
    project.await_status(lambda _: True)
    for name in ("stacks", "images"):
        project.write(f"run/{name}", "a file where a folder should go")
    mirror = project.folder / "store" / project.status("run")["id"]
    project.await_steps()
    project.write("run/requests/stacks-1", "")
    for text in ("the stacks were not stored", "an image of rank 0 at step 0 was not stored"):
        project.await_status(lambda _: text in job.console.read_text())  # noqa: B023

    def is_stalled():
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            return os.mkfifo(mirror / "metrics/.incoming-upload") is None

    wait_until(is_stalled, "the store's next upload will wait for ever")
    project.await_steps(project.status("run")["step"] + 1)
    shutil.rmtree(project.folder / "run/requests")
    stopping = project.start("stop", "run")
    wait_until(lambda: "decided: stopped" in (project.folder / "run/diagnostic.log").read_text(), "it stops")
    project.launch("stop", "run")
    assert "stopping without completing the mirror" in project.finish(job, 143)
    project.finish(stopping)


def test_without_a_budget_the_death_of_ray_is_a_clear_failure_that_leaves_nothing(project):
    job = project.start(project.spec(run=WRITER, framework="none", ranks=1), "--run-dir", "run")
    project.await_steps()
    ray_hosts(project)[0].kill()
    assert "failed: the process that hosts Ray on this machine was killed" in project.finish(job, 1)
    assert outputs(project, 0) == of_attempts(1)
    wait_until(lambda: not project.processes() and not os.listdir(project.temp), "nothing is left")


def test_a_head_that_dies_as_it_starts_is_started_again_or_named(project):
    job = project.start(
        project.spec(run="true", framework="none", ranks=1, retry={"max": 1}), "--run-dir", "run"
    )
    wait_until(lambda: named("gcs_server", project.processes()), "Ray starts")[0].kill()
    code, console = job.wait(PATIENCE), job.console.read_text()
    assert "Ray's gcs_server on this machine died" in console and "Traceback" not in console
    assert (code, project.status("run")["attempts"]) in ((0, 2), (1, 1))  # the second if it was being joined


def test_a_stop_ends_a_collection_that_would_take_hours_and_loses_nothing(project):
    # An open of a leased file waits, as one on a dead network disk does.
    program = """
import fcntl, os, signal, sys, time
signal.signal(signal.SIGIO, lambda *_: open("asked", "w").close())
fcntl.fcntl(held := os.open(sys.argv[1], os.O_RDWR), fcntl.F_SETLEASE, fcntl.F_WRLCK)
print(flush=True); time.sleep(3600)
"""
    job = project.start(
        project.spec(run=WRITER, framework="none", ranks=1, timeouts={"stop": 1}), "--run-dir", "run"
    )
    project.await_steps()
    [file] = project.temp.glob("*/*/outputs/rank-0/latest")
    options = {"stdout": subprocess.PIPE, "cwd": project.folder}
    with subprocess.Popen([sys.executable, "-c", program, file], **options) as holder:
        try:
            holder.stdout.readline()
            project.write("end-1", "")
            wait_until((project.folder / "asked").exists, "the collection waits")
            project.launch("stop", "run")
        finally:
            holder.kill()
    assert "stopping without the rest of the outputs" in project.finish(job, 143)
    project.write("end-2", "")
    project.launch("resume", "run")
    assert outputs(project, 0) == of_attempts(2)


@pytest.mark.cluster
def test_an_output_that_does_not_fit_stays_on_its_node_until_a_resume_has_room(project, small_disk):
    command = "cd $LAUNCH_OUTPUT_DIR; [ $LAUNCH_ATTEMPT = 2 ] || "
    command += "{ head -c 30000000 /dev/zero > large; echo 1 > small; exit 4; }"
    (project.folder / "run").symlink_to(small_disk)
    done = project.launch(project.spec(run=command, framework="none", ranks=1), "--run-dir", "run", code=4)
    [large] = project.temp.glob("*/rank-0/large")
    assert f"stays on {os.uname().nodename} in {large.parents[1]}" in done.stderr
    assert outputs(project, 0) == {"small": "1"}
    subprocess.run(["mount", "-o", "remount,size=64m", small_disk], check=True)
    project.launch("resume", "run")
    assert (small_disk / "outputs/rank-0/large").stat().st_size == 30_000_000 and not large.exists()
