"""Stragglers, phases and the live view, with real runs."""

import json
import sys
import termios

from harness import PATIENCE
from pseudo_terminal import Terminal


def sleepy_job(project, slow_rank):
    params = {"steps": 48, "batch_size": 1, "reader_threads": 0, "lr": 0.01, "checkpoint_every": 24}
    params["mode"] = "pynative"  # it starts sooner
    return project.spec(
        "sleepy_recipe.py", recipe="sleepy_recipe:Sleepy", params=params, env={"SLOW_RANK": slow_rank}
    )


def test_a_rank_whose_data_comes_30_percent_slower_is_named(project):
    job = project.start(sleepy_job(project, "1"), "--run-dir", "run")
    live = project.await_status(
        lambda status: status.get("pace") and status["ranks"][1]["cpu_percent"] is not None
    )
    console = project.finish(job)
    [found] = project.status("run")["stragglers"]
    assert (found["rank"], found["reason"]) == (1, "data") and found["lost_seconds"] > 0
    assert console.count("WARNING: on ") == 1 and f"\nstraggler  {found['text']}\n" in console
    row = live["ranks"][1]
    assert row["memory_bytes"] > 100 << 20 and row["step_seconds"] > row["data_seconds"] >= 0.195


def test_an_even_run_names_none_and_records_its_phases_and_versions(project):
    done = project.launch(sleepy_job(project, "none"), "--run-dir", "run")
    status = project.status("run")
    assert status["stragglers"] == [] and "slow" not in done.stderr and "  ETA " in done.stderr
    assert list(status["versions"]) == ["ranklaunch", "Ray", "Python", "MindSpore"]
    assert status["versions"]["Python"] == sys.version.split()[0]
    events = map(json.loads, (project.folder / "run/events.jsonl").read_text().splitlines())
    assert [event["phase"] for event in events if event["kind"] == "phase"] == [
        *("starting", "connecting", "preparing", "training"),
        *("saving", "training") * 2,
        "ending",
    ]


def test_a_stuck_terminal_stalls_nothing_and_is_clean_after_a_restart(project):
    command = "python stepper.py --steps 20 --every 10 --crash-at 15"
    spec = project.spec("stepper.py", run=command, framework="none", retry={"max": 1})
    with Terminal() as terminal:
        job = terminal.start(project, spec, "--run-dir", "run")
        terminal.showing("no step yet")
        termios.tcflow(terminal.device, termios.TCOOFF)
        project.await_status(lambda status: status["state"] == "succeeded")
        termios.tcflow(terminal.device, termios.TCOON)
        terminal.showing("run folder")
        assert job.wait(PATIENCE) == 0
        text = terminal.text()
    assert "a crash on purpose" in text and "left at step 20" in text and "after 2 attempts" in text
    assert "──" not in text and "step time" not in text
