"""Creating, finding, reading and resuming run folders."""

import json
import math
import os
import time

import pytest

from ranklaunch.errors import InputError, LaunchError
from ranklaunch.store.durable import JsonLines, append, replace_file
from ranklaunch.store.run import RunFolder
from ranklaunch.store.runs import all_runs, find_run
from ranklaunch.store.writer import RunWriter


@pytest.fixture(autouse=True)
def runs_in_tmp(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_RUNS_DIR", str(tmp_path / "runs"))
    monkeypatch.chdir(tmp_path)


def abandoned(name="job", folder=None):
    writer = RunWriter.create(name, "run: x\n", ["a=1"], folder)
    writer.close()
    return writer.run


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_torn_line_is_read_once_it_is_whole_and_garbage_never(tmp_path):
    path = tmp_path / "lines"
    lines = JsonLines(path, is_whole=lambda record: True)
    assert list(lines) == []
    append(path, b'{"a": 1}\n\xff\x00{\n17\n{"b": 2}')
    assert list(lines) == [{"a": 1}]
    append(path, b"\n")
    assert (list(lines), list(lines)) == ([{"b": 2}], [])


def test_a_failed_write_keeps_the_old_file_and_leaves_no_draft(tmp_path, monkeypatch):
    def full(_):
        raise OSError("full")

    replace_file(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="full"):
        replace_file(tmp_path / "file", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_run_is_lost_when_its_driver_lets_go_before_the_end():
    writer = RunWriter.create("job", "", [], None)
    edit(writer.run.status_file, heartbeat=0)  # on this host only the lock counts
    assert writer.run.status()["state"] == "pending"
    with pytest.raises(InputError, match="still live"):
        RunWriter(writer.run)
    writer.close()
    assert writer.run.status()["state"] == "lost"
    edit(writer.run.status_file, state="stopped")
    assert writer.run.status()["state"] == "stopped"


@pytest.mark.parametrize(("age", "state"), [(0, "pending"), (90, "lost")])
@pytest.mark.parametrize("elsewhere", [True, False], ids=["another host", "an unreadable lock"])
def test_without_the_lock_the_heartbeat_decides(age, state, elsewhere):
    run = abandoned()
    edit(run.status_file, heartbeat=time.time() - age)
    if elsewhere:
        edit(run.status_file, driver={"host": "elsewhere.invalid", "pid": 1})
    else:
        run.lock_file.unlink()
        run.lock_file.mkdir()
    assert run.status()["state"] == state


def test_resuming_clears_what_the_last_driver_left():
    run = abandoned()
    edit(run.status_file, state="failed", exit_code=3, attempts=2)
    append(run.events_file, b'{"kind": "to')
    run.request("stop")
    run.checkpoints.incoming("5").mkdir(parents=True)
    writer = RunWriter(run)
    writer.resume("run: y\n", ["b=2"])
    writer.add_event("note", text="again")
    status = run.status()
    assert (status["state"], status["exit_code"], status["attempts"]) == ("pending", None, 2)
    assert (status["overrides"], run.spec_file.read_text()) == (["a=1", "b=2"], "run: y\n")
    assert [event["kind"] for event in run.events()] == ["note"]
    assert writer.take_requests() == {} and not run.checkpoints.incoming("5").exists()
    name = run.request("stacks")
    assert (writer.take_requests(), writer.take_requests()) == ({name: ""}, {})
    writer.close()


def test_metrics_come_in_the_order_of_attempts_as_strict_json():
    writer = RunWriter.create("job", "", [], None)
    for attempt, value in [(10, math.nan), (2, -math.inf), (1, 0.5)]:
        writer.add_metrics(attempt, {0: [(0, 1, {"loss": value})]})
    append(writer.run.metrics_file(2), b'{"step": 1}\n{"attempt": 2, "ra')
    writer.close()
    assert [point["value"] for point in writer.run.metrics()] == [0.5, "-Infinity", "NaN"]


def test_finding_runs(tmp_path):
    with pytest.raises(InputError, match="there is no run"):
        find_run(None)
    runs = [abandoned("zebra"), abandoned("zeta", tmp_path / "runs/a"), abandoned("m", tmp_path / "runs/ab")]
    outside = abandoned(folder=tmp_path / "outside")
    (tmp_path / "runs/junk").mkdir()
    assert [run.path for run in all_runs()] == [run.path for run in runs]
    wanted = {
        None: runs[2],
        "zeb": runs[0],
        runs[1].record()["id"]: runs[1],
        "a": runs[1],
        "outside": outside,
    }
    assert {name: find_run(name).path for name in wanted} == {name: run.path for name, run in wanted.items()}
    for name, message in [
        ("ze", "fits 2 runs"),
        ("junk", "no run folder"),
        ("", "empty"),
        ("x" * 999, "no run"),
    ]:
        with pytest.raises(InputError, match=message):
            find_run(name)


def test_a_job_s_name_cannot_move_its_folder(tmp_path):
    run = abandoned("../../a b/" + "c" * 500)
    assert run.path.parent == tmp_path / "runs" and run.path.name.startswith("a_b_ccc")


def test_a_newer_format_is_refused():
    abandoned().record_file.write_text('{"format": 2}')
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        find_run(None)


@pytest.mark.parametrize("text", ["", "[]", "null", '{"format": 1}', '{"state": "running"'])
def test_a_damaged_record_is_named(text):
    run = abandoned()
    run.record_file.write_text(text)
    with pytest.raises(LaunchError, match=r"run\.json: it is damaged"):
        run.status()


def test_a_folder_in_use_is_refused_and_left_alone(tmp_path):
    (tmp_path / "used").mkdir()
    (tmp_path / "used/data").write_text("mine")
    for folder, message in [
        (tmp_path / "used", "not empty. Choose a new folder"),
        (abandoned().path, "not empty. Use `launch resume`"),
        (tmp_path / "used/data", "cannot write the run folder"),
    ]:
        with pytest.raises(InputError, match=message):
            abandoned(folder=folder)
    assert os.listdir(tmp_path / "used") == ["data"] and not RunFolder(tmp_path / "used").is_run()
