"""`launch drill`."""

import json
import os

import pytest

from ranklaunch.control.drill import Trace, Verdict, judge, step_to_strike

OWN = {"checkpoints": {"watch": "ckpt/*.ckpt"}, "resume_args": "${checkpoint.file}"}


def drill(project, *args, code=1):
    before = {file: file.read_bytes() for file in project.folder.rglob("*") if file.is_file()}
    found = json.loads(project.launch("drill", "--json", *args, code=code).stdout)
    assert {file: file.read_bytes() for file in project.folder.rglob("*") if file.is_file()} == before
    assert project.processes() == []
    return found


@pytest.mark.in_process
@pytest.mark.parametrize(
    ("mistake", "verdict", "reason", "step"),
    [
        ("none", "exact", "", None),
        ("unseeded", "differs", "not_repeatable", 1),
        ("data", "differs", "data_restarts", 11),
        ("optimizer", "differs", "optimizer_state", 12),
        ("weights", "starts_over", "nothing_loaded", 11),
    ],
)
@pytest.mark.slow
def test_each_mistake_is_named(project, mistake, verdict, reason, step):
    project.write("ckpt/net-10.ckpt", "a real checkpoint")
    spec = project.spec("own_resuming.py", ranks=1, run=f"python own_resuming.py {mistake}", **OWN)
    found = drill(project, spec, "--steps", 19, code=int(verdict != "exact"))
    assert (found["verdict"], found["reason"], found["first_differing_step"]) == (verdict, reason, step)
    assert found["recovery_seconds"] > 0 and found["repeated_steps"] >= (12 if mistake == "weights" else 2)
    assert os.path.isdir(found["runs"]) if step else not os.listdir(project.temp)


@pytest.mark.in_process
@pytest.mark.slow
def test_a_script_without_a_spec_starts_over_until_the_launcher_saves_it(project):
    project.spec("augmented.py")
    found = drill(project, "-n", 2, "augmented.py")
    assert (found["verdict"], found["reason"]) == ("starts_over", "no_checkpoint")
    assert (
        drill(project, "-n", 2, "--set", "checkpoints.every=auto", "augmented.py", code=0)["verdict"]
        == "exact"
    )


@pytest.mark.in_process
def test_a_job_may_not_write_outside_its_copy(project, tmp_path):
    (real := tmp_path / "last.pt").write_text("weeks of training")
    spec = project.spec(ranks=1, framework="none", run=["python", "-c", f"open({str(real)!r}, 'w')"])
    found = drill(project, spec)
    assert found["verdict"] == "fails" and str(real) in found["advice"] and "--set" in found["advice"]
    assert real.read_text() == "weeks of training"


def test_checkpoints_on_a_shared_disk_are_not_put_at_risk(project):
    spec = project.spec(run="python train.py", checkpoints={"watch": "/shared/iter_*", "in_place": True})
    assert "would write among the real checkpoints" in project.launch("drill", spec, code=2).stderr


def trace(steps, loss=lambda step: 1 / step, weight=None):
    losses = {step: {("loss", 0): loss(step)} for step in steps} if loss else {}
    return Trace(losses, list(steps), [(step, (weight(step),)) for step in steps] if weight else [])


PLAIN, BEFORE, AFTER = range(1, 31), range(1, 13), range(11, 33)


@pytest.mark.parametrize(
    ("after", "from_step", "expected"),
    [
        (trace(AFTER), 10, Verdict("exact")),
        (trace(AFTER), None, Verdict("exact")),  # the script has found its own files
        (trace(PLAIN), None, Verdict("starts_over", "no_checkpoint")),
        (trace(PLAIN), 10, Verdict("starts_over", "nothing_loaded")),
        (trace(PLAIN, lambda step: 1 / (step + 9)), 10, Verdict("differs", "data_restarts", 1)),
        (trace(range(15, 31, 5), lambda step: 0), 10, Verdict("differs", "unknown", 15)),
        (trace(range(31, 40)), 30, None),
    ],
)
def test_judging_by_the_loss_alone(after, from_step, expected):
    assert judge(trace(PLAIN), trace(BEFORE), after, from_step) == expected


@pytest.mark.parametrize("loss", [None, lambda step: 0.5])
def test_the_weights_decide_where_the_loss_is_rounded_or_not_shown(loss):
    def judged(weight):
        return judge(trace(PLAIN, loss, float), trace(BEFORE, loss, float), trace(AFTER, loss, weight), 10)

    assert judged(float) == Verdict("exact")
    assert judged(lambda step: step + 1e-9) == Verdict("differs", "unknown", 11)
    assert judged(lambda step: step - 10.0).verdict == "starts_over"


def test_a_running_mean_is_no_difference():
    plain, before = trace(PLAIN, weight=float), trace(BEFORE, weight=float)
    assert judge(plain, before, trace(AFTER, float, float), 10) == Verdict("exact", "only_the_log", 11)


@pytest.mark.parametrize(("saved", "expected"), [([6, 12, 18], 14), ([6, 30], 8), ([29], 20), ([], 20)])
def test_the_strike_comes_soon_after_a_save(saved, expected):
    assert step_to_strike(1, 30, saved) == expected
