"""`launch metrics`, `status`, `ls` and `checkpoint`."""

import json
import math
import os

import pytest
from written_run import WrittenRun, launch

from ranklaunch.views import summary
from ranklaunch.views.metrics import curves

CAUSE = {
    **{"kind": "exception", "rank": 1, "host": "node-a", "device": 1, "step": 40},
    **{"message": "ValueError: \x1b[2Jbad", "traceback": "Traceback\nValueError: bad\n"},
    **{"last_lines": ["loading", "ValueError: bad"], "same_on": [2, 3], "advice": "Mend it."},
    **{"others": [{"ranks": [0], "message": "peer left\ndetails"}], "gave_up": "no budget"},
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_RUNS_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return WrittenRun(tmp_path / "my run", overrides=["params.lr=0.1"])


def report(run, attempt, rank, losses):
    run.writer.add_metrics(attempt, {rank: [(100.5, step, {"loss": loss}) for step, loss in losses.items()]})


def test_columns_line_up_beside_chinese_text():
    assert summary.table([("训练", "a"), ("abc", "b")]) == "训练  a\nabc   b"


def test_attempts_make_one_curve_while_every_point_is_kept(run):
    report(run, 1, 0, {1: 8, 2: 6, 3: 50, 4: 50, 5: 50})
    report(run, 1, 1, {1: 10, 2: 8, 3: 50, 4: 50})
    report(run, 2, 0, {3: 2, 4: math.nan})  # with one rank fewer
    assert str(curves(run.run.metrics())) == "{'loss': {1: 9.0, 2: 7.0, 3: 2.0, 4: nan}}"
    assert launch("metrics").out.splitlines()[1].split() == ["loss", "4", "4", "9", "nan", "2", "9"]
    assert len(launch("metrics", "--json").out.splitlines()) == 11


def test_metrics_as_json_and_csv(run):
    assert (launch("metrics").out, launch("metrics", "--json").out) == ("no metrics have been reported\n", "")
    run.writer.add_metrics(1, {0: [(100.5, 3, {"a,b": math.inf, "\x1b[0m=1+1": -0.5})]})
    first = json.loads(launch("metrics", "--json").out.splitlines()[0])
    assert first == {"attempt": 1, "rank": 0, "step": 3, "time": 100.5, "name": "a,b", "value": "Infinity"}
    assert launch("metrics", "--csv").out.splitlines() == [
        "attempt,rank,step,time,name,value",
        '1,0,3,100.5,"a,b",Infinity',
        "1,0,3,100.5,'=1+1,-0.5",
    ]


def test_status_as_json_lists_whole_checkpoints_oldest_first(run):
    paths = {step: run.checkpoint(step, {"a.ckpt": b"data"}) for step in (10, 9, 11)}
    (paths[11] / "a.ckpt").write_bytes(b"")
    run.end(step=40)
    status = json.loads(launch("status", "--json").out)
    expected = {"state": "succeeded", "exit_code": 0, "attempts": 1, "step": 40, "cause": None}
    assert {key: status[key] for key in expected} == expected
    assert status["checkpoints"] == [{"step": step, "path": str(paths[step])} for step in (9, 10)]


def test_status_tells_the_cause(run):
    run.checkpoint(30, {"a.ckpt": b"data"})
    run.end(state="failed", exit_code=3, cause=CAUSE, step=40, total_steps=50, metrics={"loss": "NaN"})
    head, ranks, cause = launch("status").out.split("\n\n")
    assert "(exit code 3)\nreached    step 40/50  loss nan\n" in head
    assert head.endswith(f"launch resume '{run.path}'")
    assert ranks.splitlines()[2].split() == ["1", "node-a", "1", "100", "training", "40"]
    assert cause.splitlines() == [
        "cause: rank 1 (host node-a, device 1, last step 40): ValueError: bad",
        *("  its last lines:", "    loading", "  its traceback:", "    Traceback", "    ValueError: bad"),
        *("  the same on rank 2-3", "  then rank 0: peer left"),
        *("  no further attempt: no budget", "  what to try: Mend it."),
    ]


def test_ls_goes_on_past_a_damaged_run(run, tmp_path):
    run.end(step=40, metrics={"loss": 0.1, "val/top1": 0.975})
    WrittenRun(tmp_path / "damaged").run.record_file.write_text("{}")
    WrittenRun(tmp_path / "abandoned").writer.close()
    result = launch("ls")
    _, first, second = (line.split() for line in result.out.splitlines())
    assert (first[1], first[4:]) == ("succeeded", ["40", "val/top1", "0.975", "params.lr=0.1"])
    assert second[1] == "lost" and "damaged/run.json: it is damaged" in result.err
    assert [status["state"] for status in json.loads(launch("ls", "--json").out)] == ["succeeded", "lost"]


def test_ls_without_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_RUNS_DIR", str(tmp_path / "none"))
    assert launch("ls") == (0, b"", f"launch: there is no run in {tmp_path / 'none'}\n")
    assert launch("ls", "--json").out == "[]\n"


def test_the_newest_or_best_checkpoint_is_verified_first(run):
    paths = [run.checkpoint(step, {"a.ckpt": b"data"}) for step in (1, 2, 3)]
    run.end(best_step=1)
    assert (launch("checkpoint").out, launch("checkpoint", "--best").out) == (
        f"{paths[2]}\n",
        f"{paths[0]}\n",
    )
    for path in (paths[0], paths[2]):
        (path / "a.ckpt").write_bytes(b"dato")
    newest, best = launch("checkpoint"), launch("checkpoint", "--best")
    assert newest.out == f"{paths[1]}\n" and "step 3 is damaged" in newest.err
    assert (best.code, best.raw) == (1, b"")


def test_copying_a_checkpoint_out(run, tmp_path):
    run.checkpoint(1, {"a.ckpt": b"weights", "state.json": b"much longer than those"})
    assert launch("checkpoint", "-o", "new/copy").out == f"{tmp_path / 'new/copy'}\n"
    assert sorted(os.listdir("new/copy")) == ["a.ckpt", "manifest.json", "state.json"]
    assert launch("checkpoint", "-o", "new/one.ckpt").code == 0
    for output, code, message in [
        ("new/copy", 2, "exists already"),
        ("new/one.ckpt", 2, "exists already"),
        ("one.safetensors", 2, "not one .safetensors file"),
        ("new/one.ckpt/below", 1, "cannot copy"),
        ("x" * 999, 1, "cannot copy"),
    ]:
        result = launch("checkpoint", "-o", output)
        assert result.code == code and message in result.err
    assert (tmp_path / "new/one.ckpt").read_bytes() == b"weights"


def test_the_parts_of_several_ranks_are_not_passed_off_as_one_file(run):
    run.checkpoint(1, {"rank_0/a.ckpt": b"0", "rank_1/a.ckpt": b"1"}, parts=2)
    assert launch("checkpoint", "-o", "one.ckpt").code == 2 and not os.path.exists("one.ckpt")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("metrics --json --csv", 2, "not both"),
        ("checkpoint", 1, "no whole checkpoint"),
        ("checkpoint --best", 1, "checkpoints.best"),
        *((f"{name} absent", 2, "See `launch ls`") for name in ("status", "logs", "metrics", "checkpoint")),
    ],
)
def test_clear_errors(run, arguments, code, message):
    result = launch(*arguments.split())
    assert (result.code, result.raw) == (code, b"") and message in result.err


@pytest.mark.parametrize("command", ["status", "logs", "metrics", "checkpoint"])
def test_every_command_refuses_a_newer_format(run, command):
    run.run.record_file.write_text('{"format": 2}')
    result = launch(command)
    assert result.code == 2 and "Upgrade ranklaunch" in result.err
