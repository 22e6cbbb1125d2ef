"""Restarts, hangs, checkpoints and resuming."""

import json
import os
import signal
from pathlib import Path

import pytest

from harness import wait_until


def stepper(project, options, **fields):
    return project.spec("stepper.py", run=f"python stepper.py {options}", framework="none", **fields)


def stored_steps(status):
    return [checkpoint["step"] for checkpoint in status["checkpoints"]]


def test_a_crash_restarts_the_gang_from_each_ranks_own_part(project):
    project.launch(
        stepper(project, "--steps 20 --crash-at 13", retry={"max": 1}, checkpoints={"ranks": "all"})
    )
    status = project.status()
    assert (status["attempts"], status["cause"], stored_steps(status)) == (2, None, [15, 20])
    for rank in range(2):
        assert f"resumed step 10 of rank {rank}" in project.output(rank)
    steps = [(point["attempt"], point["step"]) for point in project.metrics("loss") if point["rank"] == 1]
    assert steps == [(1, step) for step in range(1, 13)] + [(2, step) for step in range(11, 21)]
    assert status["goodput"]["recovery_seconds"] > 0
    assert status["goodput"]["repeated_seconds"] > 0


@pytest.mark.in_process
def test_a_step_that_is_saved_again_keeps_every_ranks_latest_part(project):
    program = """
import os, ranklaunch_worker as job
for version in range(4 - 2 * int(os.environ["RANK_ID"])):
    with job.checkpoint(10) as folder:
        (folder / "weights").write_text(str(version))
"""
    project.launch(
        project.spec(run=["python", "-c", program], framework="none", checkpoints={"ranks": "all", "keep": 1})
    )
    folder = Path(project.launch("checkpoint").stdout.strip())
    assert [(folder / f"rank_{rank}" / "weights").read_text() for rank in range(2)] == ["3", "1"]
    assert os.listdir(folder.parent) == ["10"]


@pytest.mark.in_process
def test_an_output_that_a_later_attempt_writes_anew_is_kept(project):
    command = "cd $LAUNCH_OUTPUT_DIR; echo $LAUNCH_ATTEMPT | tee anew >> grown; exit $((2 - LAUNCH_ATTEMPT))"
    project.launch(
        project.spec(run=command, framework="none", ranks=1, retry={"max": 1, "backoff": 0}),
        "--run-dir",
        "run",
    )
    collected = {path.name: path.read_text() for path in (project.folder / "run/outputs/rank-0").iterdir()}
    assert collected == {"anew": "2\n", "anew.before-attempt-2": "1\n", "grown": "1\n2\n"}


@pytest.mark.in_process
def test_a_script_that_always_raises_stops_after_its_budget(project):
    spec = project.spec(run=["python", "-c", "1 / 0"], framework="none", retry={"max": 2, "backoff": "0.1s"})
    done = project.launch(spec, code=1)
    assert project.status()["attempts"] == 3
    assert "retry.max allows 2 restart(s)" in done.stderr


@pytest.mark.in_process
def test_bad_arguments_are_not_retried(project):
    project.launch(stepper(project, "--no-such-option", retry={"max": 5}), code=2)
    assert project.status()["attempts"] == 1


@pytest.mark.in_process
def test_a_model_checkpoint_script_goes_on_from_its_last_file(project):
    command = "python model_train.py --save --epochs 4 --crash-in-epoch 3 --pretrained ${checkpoint.file}"
    done = project.launch(
        project.spec("model_train.py", run=command, retry={"max": 1}, checkpoints={"watch": "ckpt/*.ckpt"})
    )
    assert "loaded net-2_5.ckpt" in project.output(1)
    assert [
        point["step"] for point in project.metrics("loss") if point["attempt"] == 2 and point["rank"] == 0
    ] == list(range(11, 21))
    assert stored_steps(project.status()) == [15, 20]
    assert "WARNING" not in done.stderr


@pytest.mark.in_process
def test_watch_takes_only_finished_files(project):
    program = """
import os, time
print("step: 1"); open("one.bin", "w").write("whole")
time.sleep(0.3); print("step: 2")
half = open("two.bin", "w"); half.write("ha"); half.flush()
time.sleep(3); os.kill(os.getpid(), 9)
"""
    project.write("old.bin", "from another run")
    project.launch(
        project.spec(
            run=["python", "-c", program], framework="none", ranks=1, checkpoints={"watch": "*.bin"}
        ),
        code=137,
    )
    [checkpoint] = project.status()["checkpoints"]
    assert sorted(os.listdir(checkpoint["path"])) == ["manifest.json", "one.bin"]


@pytest.mark.in_process
def test_a_script_that_starts_again_does_not_push_out_further_files(project):
    command = """
for step in $(seq 1 $((LAUNCH_ATTEMPT == 1 ? 5 : 2))); do
  echo "step: $step"; echo $LAUNCH_ATTEMPT > net_$step.bin; sleep 0.6
done; exit $((2 - LAUNCH_ATTEMPT))"""
    spec = project.spec(
        run=command, framework="none", ranks=1, retry={"max": 1}, checkpoints={"watch": "*.bin"}
    )
    done = project.launch(spec)
    assert "its steps start again at 1" in done.stderr
    assert stored_steps(project.status()) == [4, 5]


@pytest.mark.in_process
def test_outputs_are_collected_after_a_failure_for_which_an_idle_watch_is_not_blamed(project):
    command = (
        "echo $RANK_ID > $LAUNCH_OUTPUT_DIR/own.txt; mkdir -p plots; echo x > plots/a.png; sleep 0.3; exit 4"
    )
    spec = project.spec(run=command, framework="none", outputs=["**/*.png"], checkpoints={"watch": "*.ckpt"})
    done = project.launch(spec, "--run-dir", "run", code=4)
    outputs = project.folder / "run" / "outputs"
    collected = {str(path.relative_to(outputs)): path.read_text() for path in outputs.rglob("*.*")}
    assert collected == {"rank-0/own.txt": "0\n", "rank-1/own.txt": "1\n", "rank-0/plots/a.png": "x\n"}
    assert "WARNING" not in done.stderr


@pytest.mark.in_process
def test_the_best_checkpoint_stays_beside_the_newest(project):
    scores = json.dumps({"5": 0.2, "10": 0.9, "15": "nan", "20": 0.5, "25": "nan"})
    best = {"metric": "val/score", "mode": "max"}
    project.launch(
        stepper(project, f"--steps 25 --scores '{scores}'", ranks=1, checkpoints={"keep": 1, "best": best})
    )
    assert stored_steps(project.status()) == [10, 25]
    project.launch("checkpoint", "--best", "-o", "best")
    assert json.loads((project.folder / "best" / "state.json").read_text()) == [10, 0]


@pytest.mark.in_process
def test_resume_passes_over_a_damaged_checkpoint_and_tells_of_changed_code(project):
    project.launch(stepper(project, "--steps ${params.steps}", params={"steps": 10}))
    (Path(project.status()["checkpoints"][-1]["path"]) / "state.json").write_text("[99, 0]")
    with open(project.folder / "stepper.py", "a") as script:
        script.write("# edited\n")
    done = project.launch("resume", "--set", "params.steps=15")
    assert "the checkpoint of step 10 is damaged" in done.stderr
    assert "the code has changed since the run last started: stepper.py" in done.stderr
    assert "resumed step 5" in project.output(1)
    assert stored_steps(project.status()) == [10, 15]


def test_training_waits_when_the_driver_takes_no_checkpoints(project):
    job = project.start(stepper(project, "--every 1", ranks=1), "--run-dir", "run")
    project.await_steps(3)
    job.send_signal(signal.SIGSTOP)
    [channel] = project.temp.glob("*/*/attempt-1-rank-0")

    def last_messages():
        return [
            json.loads(line).get("phase")
            for line in (channel / "messages.jsonl").read_text().splitlines()[-9:-1]
        ]

    wait_until(lambda: set(last_messages()) == {"saving"}, "the rank waits")
    assert len(list((channel / "staging").iterdir())) == 2
    job.send_signal(signal.SIGCONT)
    project.await_steps(project.status("run")["step"] + 10)
    job.terminate()
    project.finish(job, 143)


@pytest.mark.in_process
def test_the_rank_that_hangs_is_named_and_every_stack_is_stored(project):
    spec = project.spec("collectives.py", run="python collectives.py hang", timeouts={"step": "5s"})
    done = project.launch(spec, "--run-dir", "run", code=1)
    cause = project.status("run")["cause"]
    assert (cause["kind"], cause["rank"]) == ("hang", 1)
    assert "stuck_in_own_code" in done.stderr
    stacks = json.loads((project.folder / "run" / "stacks" / "attempt-1-hang.json").read_text())
    assert [(stack["rank"], stack["step"], bool(stack["frames"])) for stack in stacks] == [
        (0, 2, True),
        (1, 2, True),
    ]


@pytest.mark.in_process
@pytest.mark.slow
def test_a_healthy_rank_may_pause_for_a_minute(project):
    project.launch(project.spec("collectives.py", run="python collectives.py pause"))
    assert [point["value"] for point in project.metrics("total")] == [2.0] * 10


@pytest.mark.cluster
def test_a_full_disk_on_the_driver_leaves_the_earlier_checkpoints_whole(project, small_disk):
    spec = stepper(project, "--bytes 10000000", ranks=1, retry={"max": 2})
    done = project.launch(spec, "--run-dir", small_disk / "run", code=1)
    assert "the driver's disk is full" in done.stderr
    assert "Traceback" not in done.stderr
    status = project.status(small_disk / "run")
    assert (status["cause"]["kind"], status["attempts"], stored_steps(status)) == ("disk_full", 1, [5, 10])
    [unstored] = project.temp.glob("*/rank-0/unstored-checkpoint-*/weights.bin")
    assert str(unstored.parents[2]) in done.stdout and unstored.stat().st_size == 10_000_000
    assert project.launch("checkpoint", small_disk / "run").stdout.endswith("/10\n")


@pytest.mark.cluster
def test_a_full_disk_on_a_node_is_named(project, small_disk):
    project.launch(
        stepper(
            project,
            "--steps ${params.steps} --bytes ${params.bytes}",
            ranks=1,
            params={"steps": 5, "bytes": 1},
        )
    )
    more = ("--set", "params.steps=10", "--set", "params.bytes=30000000", "--set", "retry.max=2")
    done = project.launch("resume", *more, env={"TMPDIR": str(small_disk)}, code=1)
    assert "No space left on device" in done.stderr
    status = project.status()
    assert (status["cause"]["kind"], status["attempts"], stored_steps(status)) == ("disk_full", 2, [5])
