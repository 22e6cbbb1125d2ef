"""The Python API, on specs and on written run folders."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from written_run import WrittenRun

from ranklaunch import api


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAUNCH_RUNS_DIR", str(tmp_path / "runs"))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


def test_importing_it_loads_nothing_heavy():
    program = "import sys, ranklaunch.api; print(*{'ray', 'pydantic', 'rich', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"\n"


def test_a_built_spec_equals_the_file_with_the_same_fields(tmp_path):
    Path("job.yaml").write_text("recipe: digits\nparams: {lr: 1e-5, steps: 3}\nenv: {A: 1}\nworkdir: .\n")
    params = {"lr": np.float64(1e-5), "steps": np.int64(3)}
    built = api.Spec({"recipe": "digits"}, params=params, env={"A": 1}, workdir=tmp_path)
    assert built.to_dict() == api.Spec.load("job.yaml").to_dict()


def test_an_override_makes_a_new_spec_in_the_same_folder(tmp_path, monkeypatch):
    base = api.Spec(recipe="digits", params={"lr": 0.5})
    monkeypatch.chdir("/")
    changed = base.override({"params.lr": 1e-5, "params.batch_norm": True}).override({"outputs": ("*.png",)})
    fields = changed.to_dict()
    assert (fields["params"]["lr"], fields["params"]["batch_norm"]) == (1e-5, True)
    assert (list(fields["outputs"]), fields["workdir"]) == (["*.png"], str(tmp_path))
    assert base.to_dict()["params"]["lr"] == 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.Spec(run="x", retyr={}), r"^retyr: unknown field. Did you mean retry\?"),
        (lambda: api.Spec(run="x", params={"f": len}), "^params.f: a spec cannot hold a builtin"),
        (lambda: api.Spec("job.yaml"), "Spec.load"),
        (lambda: api.Spec.load("absent.yaml"), "cannot read"),
        (lambda: api.Spec(run="x").override({"retry.max": "often"}), "retry.max"),
        (lambda: api.Spec(run="x").override(["retry.max=1"]), "as a dict"),
        (lambda: api.start({"run": "x"}), "not a dict"),
        (lambda: api.start(api.Spec(run="x"), hosts=[]), "distinct names"),
        (lambda: api.run(api.Spec(run="x", resources={"nodes": 2})), "can never fit"),
        (lambda: api.open_run("absent"), "no run"),
        (lambda: api.write_report([], "report.html"), "one or more runs"),
    ],
)
def test_bad_input_is_refused_before_a_run_is_made(call, message):
    with pytest.raises(api.InputError, match=message):
        call()
    assert api.list_runs() == []


def test_a_run_is_read(tmp_path):
    written = WrittenRun(tmp_path / "runs/a")
    written.writer.add_metrics(1, {0: [(5.0, 1, {"loss": 1.0, "lr": math.inf})]})
    written.writer.add_metrics(1, {1: [(5.0, 1, {"loss": 3.0})]})
    written.log(b"\x1b[31mred\x1b[0m\nopen", rank=1)
    [run] = api.list_runs()
    assert (run.path, run.id) == (written.path, api.open_run(written.path).id)
    assert run.wait(timeout=0)["state"] == "running"
    assert [line["text"] for line in run.logs()] == ["red"]
    with pytest.raises(api.LaunchError, match="no whole checkpoint"):
        run.checkpoint()
    with pytest.raises(api.InputError, match="still running"):
        run.resume()

    best, newest = (written.checkpoint(step, {"model.ckpt": b"w"}) for step in (1, 2))
    written.end(best_step=1)
    assert run.stop() == run.wait() == run.status()
    assert (run.checkpoint(), run.checkpoint(best=True)) == (newest, best)
    assert (run.curve("loss"), run.curve("absent"), len(run.metrics())) == ({1: 2.0}, {}, 3)
    assert [point["value"] for point in run.metrics("lr")] == [math.inf]
    assert run.logs(1)[-1] == {"attempt": 1, "rank": 1, "stream": "stdout", "time": 1e9 + 1, "text": "open"}
    assert run.logs(0) == []


def test_a_driver_that_cannot_start_leaves_no_live_run(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/absent/python")
    with pytest.raises(api.LaunchError, match="cannot start a driver"):
        api.start(api.Spec(run="true"))
    assert api.open_run().wait()["state"] == "lost"
