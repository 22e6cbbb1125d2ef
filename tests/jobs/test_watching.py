"""Stragglers, phases and the live view, with real runs."""

import json
import sys
import termios

import pytest

from harness import PATIENCE
from pseudo_terminal import Terminal

EVEN_LOOP = """
import time
import ranklaunch_worker as job

for step in range(1, 49):
    began = time.perf_counter()
    time.sleep(0.1)
    job.report(step, reader_cost=time.perf_counter() - began)
"""


@pytest.mark.in_process
@pytest.mark.slow
def test_a_recipes_slow_reader_is_named_and_its_phases_and_versions_are_recorded(project):
    params = {"steps": 96, "batch_size": 1, "reader_threads": 0, "checkpoint_every": 48, "mode": "pynative"}
    spec = project.spec("sleepy_recipe.py", recipe="sleepy_recipe:Sleepy", params=params | {"lr": 0.01})
    job = project.start(spec, "--run-dir", "run")
    live = project.await_status(lambda now: now.get("pace") and now["ranks"][1]["cpu_percent"] is not None)
    console = project.finish(job)
    status = project.status("run")

    [found] = status["stragglers"]
    assert (found["rank"], found["reason"]) == (1, "data") and found["lost_seconds"] > 0
    assert console.count("WARNING: on ") == 1 and f"\nstraggler  {found['text']}\n" in console
    row = live["ranks"][1]
    assert row["memory_bytes"] > 100 << 20 and row["step_seconds"] > row["data_seconds"] >= 0.195
    assert "  ETA " in console

    assert list(status["versions"]) == ["ranklaunch", "Ray", "Python", "MindSpore"]
    assert status["versions"]["Python"] == sys.version.split()[0]
    events = map(json.loads, (project.folder / "run/events.jsonl").read_text().splitlines())
    assert [event["phase"] for event in events if event["kind"] == "phase"] == [
        *("starting", "connecting", "preparing", "training"),
        *("saving", "training") * 2,
        "ending",
    ]


@pytest.mark.in_process
def test_an_even_run_names_none(project):
    project.write("even.py", EVEN_LOOP)
    done = project.launch(project.spec(run="python even.py", framework="none"))
    status = project.status()
    assert all(row["data_seconds"] >= 0.1 for row in status["ranks"])
    assert status["stragglers"] == [] and "slow" not in done.stderr


@pytest.mark.in_process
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
