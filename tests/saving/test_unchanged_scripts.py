"""`checkpoints.every` and `job.steps` with the real command and real MindSpore."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.in_process


def events(project, kind, run="run"):
    lines = (project.folder / run / "events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["kind"] == kind]


def from_steps(project):
    return [event["from_step"] for event in events(project, "attempt")]


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.suffix != ".meta"}


@pytest.mark.parametrize(("mode", "deaths"), [("graph", [8, 12, 24, 31]), ("pynative", [14, 29])])
@pytest.mark.slow
def test_several_trainings_with_their_own_callbacks_go_on_as_if_nothing_had_happened(project, mode, deaths):
    run = ["python", "stages.py", mode, "struck", *map(str, deaths)]
    spec = project.spec("stages.py", ranks=1, run=run, checkpoints={"every": 3}, retry={"max": len(deaths)})
    plain = subprocess.run(
        [sys.executable, "stages.py", mode, "plain"],
        cwd=project.folder,
        check=True,
        capture_output=True,
        text=True,
    )
    project.launch(spec, "--run-dir", "run")

    assert from_steps(project)[1:] == {"graph": [6, 10, 21, 30], "pynative": [12, 27]}[mode]
    assert files_in(project.folder / "struck") == files_in(project.folder / "plain")
    printed = [
        {line for line in text.splitlines() if line.startswith(("epoch:", "Eval result"))}
        for text in (plain.stdout, project.output(0, "run"))
    ]
    assert printed[0] == printed[1]
    assert {point["step"] for point in project.metrics("loss", "run")} >= {18, 21, 24, 27, 30, 33}
    assert (project.status("run")["step"], events(project, "warning")) == (35, [])


@pytest.mark.parametrize("option", ["", "--loop"])
@pytest.mark.slow
def test_two_ranks_lose_a_second_to_a_kill_and_nothing_to_a_stop(project, option):
    run = f"python augmented.py --epochs 30 {option} --pause ${{params.pause}} --weights ${{params.to}}"
    checkpoints = {} if option else {"every": "auto"}  # which job.steps does unasked
    spec = project.spec(
        "augmented.py",
        run=run,
        params={"pause": 0.04, "to": "struck"},
        checkpoints=checkpoints,
        retry={"max": 1},
    )
    project.launch(spec, "--run-dir", "plain-run", "--set", "params.pause=0", "--set", "params.to=plain")

    def saved_on_the_node():
        by_rank = ({int(s.name) for s in project.temp.glob(f"**/saves/{rank}/[0-9]*")} for rank in range(2))
        return max(set.intersection(*by_rank), default=0)

    def has_a_newer_save_than_the_run_folder(status):
        stored = [event["step"] for event in events(project, "checkpoint")]
        return status["ranks"] and stored and saved_on_the_node() > max(stored)

    driver = project.start(spec, "--run-dir", "run")
    status = project.await_status(has_a_newer_save_than_the_run_folder)
    saved = saved_on_the_node()
    os.kill(status["ranks"][1]["pid"], signal.SIGKILL)
    project.await_steps(saved + 1, attempt=2)
    driver.terminate()
    project.finish(driver, 143)
    stopped = project.status("run")
    assert not (project.folder / "struck").exists(), "the script took the stop for its end"
    project.launch("resume", "run", "--set", "params.pause=0")

    assert from_steps(project)[1] >= saved and from_steps(project)[2] == stopped["step"]
    assert files_in(project.folder / "struck") == files_in(project.folder / "plain")
    status = project.status("run")
    assert (status["replicas"], status["step"], status["total_steps"]) == ("identical", 300, 300)
    last = Path(status["checkpoints"][-1]["path"])
    assert (last / "rank_0/optimizer.ckpt").samefile(last / "rank_1/optimizer.ckpt")
    assert (last / "rank_0/model.ckpt").read_bytes() != (last / "rank_1/model.ckpt").read_bytes()


def test_sunk_epochs_go_on_where_one_begins(project):
    spec = project.spec(
        "sunk.py", ranks=1, run="python sunk.py 4 16", checkpoints={"every": 5}, retry={"max": 1}
    )
    plain = subprocess.check_output([sys.executable, "sunk.py", "4"], cwd=project.folder, text=True)
    project.launch(spec, "--run-dir", "run")
    assert from_steps(project) == [None, 12]
    assert set(project.output(0, "run").splitlines()) == set(plain.splitlines())
    assert project.status("run")["step"] == 24


@pytest.mark.slow
def test_a_checkpoint_of_another_net_or_world_size_is_refused(project):
    run = "python augmented.py --epochs ${params.epochs} --width ${params.width}"
    spec = project.spec("augmented.py", run=run, params={"epochs": 1, "width": 8}, checkpoints={"every": 5})
    project.launch(spec, "--run-dir", "run")
    wider = project.launch("resume", "run", "--set", "params.epochs=2", "--set", "params.width=9", code=2)
    assert "does not fit this training (its 1.bias has shape (8,), not (9,))" in wider.stdout + wider.stderr
    more = project.launch("resume", "run", "--set", "resources.ranks_per_node=3", code=2)
    assert "Resume it with as many ranks as before" in more.stdout + more.stderr


COUNTER = """
import os, random, sys, time
import ranklaunch_worker as job
random.seed(1)
tally = {"sum": 0.0}
for stage in (10, 20):
    for step, row in job.steps([1, 2, 3], epochs=stage, state=[tally]):
        tally["sum"] += row * step * random.random()
        time.sleep(float(sys.argv[1]))
        if (stage, step) == (20, 50) and os.path.exists("fail"):
            sys.exit(1)
print("sum", tally["sum"])
"""


@pytest.mark.parametrize("every", ["auto", "1s"])
def test_a_run_that_fails_for_good_keeps_its_newest_save(project, every):
    project.write("count.py", COUNTER)
    plain = subprocess.check_output([sys.executable, "count.py", "0"], cwd=project.folder, text=True)
    assert sorted(os.listdir(project.folder)) == ["count.py"]
    project.write("fail", "")
    spec = project.spec(ranks=1, framework="none", run="python count.py 0.1", checkpoints={"every": every})
    project.launch(spec, "--run-dir", "run", code=1)
    (project.folder / "fail").unlink()
    project.launch("resume", "run", "--set", "run=python count.py 0")
    assert from_steps(project)[1] > 30 and project.output(0, "run") == plain


@pytest.mark.parametrize("program", ["print('step 1 | loss 0.5')", "pass"])
def test_a_script_that_cannot_be_saved_is_told_the_remedy(project, program):
    spec = project.spec(framework="none", run=["python", "-c", program], checkpoints={"every": "auto"})
    project.launch(spec, "--run-dir", "run")
    [warning] = events(project, "warning")
    assert "has not called Model.train" in warning["text"] and "job.steps" in warning["text"]


def test_a_script_that_ends_while_it_catches_up_has_failed(project):
    program = """
import os, time, ranklaunch_worker as job
tally = {"steps": 0}
for epoch in range(3):
    for step, _ in (held := job.steps(range(9), state=[tally])):
        tally["steps"] += 1
        if step == 4:
            break
        if (epoch, step) == (2, 3):
            time.sleep(0.5)
            os._exit(1)
    if tally["steps"] > 4 * (epoch + 1):
        break
"""
    fields = {"run": ["python", "-c", program], "checkpoints": {"every": 2}, "retry": {"max": 1}}
    project.launch(project.spec(ranks=1, framework="none", **fields), "--run-dir", "run", code=2)
    assert from_steps(project) == [None, 8]
    assert "has ended before the loop that its checkpoint is of" in project.status("run")["cause"]["message"]


def test_only_the_first_program_of_a_command_is_saved(project):
    project.write("count.py", COUNTER)
    spec = project.spec(ranks=1, framework="none", run="python count.py 0 && python count.py 0")
    project.launch(spec, "--run-dir", "run")
    assert len(set(project.output(0, "run").splitlines())) == 1
    assert ["Make it a job of its own" in event["text"] for event in events(project, "warning")] == [True]


@pytest.mark.slow
def test_a_recipe_goes_on_exactly_from_a_save_on_the_node(project):
    params = {"steps": 400, "batch_norm": True, "dropout": 0.2, "width": 256}
    spec = project.spec(recipe="digits", params=params, checkpoints={"every": "auto"}, retry={"max": 1})
    project.launch(spec, "--run-dir", "plain", "--set", "checkpoints.every=150")
    assert [event["step"] for event in events(project, "checkpoint", "plain")] == [150, 300, 400]
    driver = project.start(spec, "--run-dir", "run")
    status = project.await_status(lambda _: len(list(project.temp.glob("**/saves/*/[0-9]*"))) >= 4)
    os.kill(status["ranks"][0]["pid"], signal.SIGKILL)
    project.finish(driver)
    assert from_steps(project)[1] > events(project, "checkpoint")[0]["step"]
    ends = [files_in(project.folder / run / "checkpoints/400") for run in ("plain", "run")]
    assert ends[0] | {"manifest.json": b""} == ends[1] | {"manifest.json": b""}
