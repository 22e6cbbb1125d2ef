"""Reading and resuming a run after a power cut, without its disk, or into a full one."""

import json
import shutil
import subprocess

import pytest
from written_run import launch

from harness import BIN, ROOT
from ranklaunch.api import jobs
from ranklaunch.control import events as ev
from ranklaunch.control.failures import Cause, Failure
from ranklaunch.driver.recorder import Recorder
from ranklaunch.driver.worker_group import WorkerGroup
from ranklaunch.errors import InputError
from ranklaunch.store.run import RunFolder
from ranklaunch.views import summary


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LAUNCH_RUNS_DIR", raising=False)
    return RunFolder(shutil.copytree(ROOT / "tests/promises/format-1", tmp_path / "runs" / "run"))


@pytest.mark.parametrize("text", ["", "\0" * 99, "[]", '{"state": "running"', None])
def test_a_damaged_status_is_rebuilt_from_the_events(run, text):
    whole = run.status()
    run.status_file.unlink() if text is None else run.status_file.write_text(text)
    rebuilt = json.loads(launch("status", "--json").out)
    for key in ("state", "exit_code", "attempts", "step", "furthest_step", "checkpoints"):
        assert rebuilt[key] == whole[key]
    assert rebuilt["metrics"] == pytest.approx(whole["metrics"])
    assert "rebuilt from the run's events" in launch("status").out
    assert "validation at step 6" in launch("logs").out
    assert launch("checkpoint").out.endswith("/11\n")
    assert all(whole["id"] in launch(*words).out for words in (["ls"], ["stop"], ["report", "-o", "-"]))

    job = jobs.resumed_job(run, None)
    assert (run.status()["state"], run.status()["attempts"], "rebuilt" in run.status()) == (
        "pending",
        1,
        False,
    )
    job.writer.close()


def test_the_events_hold_what_only_the_status_knew(run):
    job = jobs.resumed_job(run, None)
    recorder = Recorder(job.spec, job.writer, pytest.fail)
    recorder.attempt_ordered(2)
    recorder.update(epochs=[1, 12], scores={6: 0.9}, best_step=6)
    recorder.write_status()
    run.status_file.write_text("")
    keys = ("state", "attempts", "epochs", "scores", "best_step")
    assert [run.status()[key] for key in keys] == ["running", 2, [1, 12], {"6": 0.9}, 6]
    recorder.finish(ev.Finish("failed", 3, Cause(Failure("oom", "no memory", 0))))
    job.writer.close()
    run.status_file.write_text("")
    assert (run.status()["exit_code"], run.status()["cause"]["kind"]) == (3, "oom")


def flip_a_bit_in_each(folder):
    for file in folder.glob("*/model.ckpt"):
        file.write_bytes(bytes([file.read_bytes()[0] ^ 1]) + file.read_bytes()[1:])


@pytest.mark.parametrize("mishap", [shutil.rmtree, flip_a_bit_in_each])
def test_a_run_that_had_checkpoints_starts_over_only_when_told_to(run, mishap):
    mishap(run.checkpoints.root)
    refusal = launch("resume", "--detach")
    assert refusal.code == 2 and "step 11, 6" in refusal.err and "--start-over" in refusal.err
    assert run.status()["state"] == "stopped"
    jobs.resumed_job(run, None, start_over=True).writer.close()
    jobs.resumed_job(run, None).writer.close()  # once is enough


def test_a_disk_that_is_not_mounted_is_named(run):
    shutil.rmtree(run.checkpoints.root)
    run.checkpoints.root.symlink_to("/mnt/absent/checkpoints")
    with pytest.raises(InputError, match=r"link to /mnt/absent/checkpoints.*step 11, 6.*Mount"):
        jobs.resumed_job(run, None)


@pytest.mark.parametrize("command", ["logs", "status", "status --json", "metrics --csv", "ls", "report -o -"])
def test_output_into_a_full_disk_gets_one_line(run, command):
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [BIN / "launch", *command.split()], stdout=full, stderr=subprocess.PIPE, text=True
        )
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "No space left on device" in line


def test_a_long_error_that_the_rank_has_printed_is_not_printed_again():
    trace = ["Traceback (most recent call last):", '  File "a.py", line 1, in f', "    g()", "TypeError: "]
    trace += [f"detail {number}" for number in range(80)]
    cause = {
        "kind": "exception",
        "rank": None,
        "message": "TypeError: detail 0",
        "traceback": "\n".join(trace),
    }
    cause |= {"last_lines": trace[-60:], "same_on": [], "others": [], "gave_up": "", "advice": ""}
    assert "g()" in (brief := summary.cause_text(cause, below_output=True)) and brief.count("detail") == 1
    assert summary.cause_text(cause).count("detail 79") == 1
    assert summary.cause_text(cause | {"last_lines": []}, below_output=True).count("detail 79") == 1


def test_an_internal_fault_points_to_the_diagnostic_log_that_holds_it(run, monkeypatch):
    async def assemble(*_, **__):
        raise KeyError("a bug, near hunter2-9")

    monkeypatch.setattr(WorkerGroup, "assemble", assemble)
    job = jobs.resumed_job(run, None, ["warm_start=false", "env.DB_PASSWORD=hunter2-9"])
    cause = job.run()["cause"]
    assert cause["kind"] == "internal" and str(run.diagnostic_log) in cause["advice"]
    log = run.diagnostic_log.read_text()
    assert "decided: StartAttempt(attempt=2)" in log and "a bug, near <secret DB_PASSWORD>" in log
