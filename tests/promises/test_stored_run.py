"""format-1/ is a real run of version 0.1.0, stopped at step 11 of 24. Never change it or make it anew.

It ran in /srv/example on the host `example`, so wherever it lies now, it has been moved.
"""

import json
import shutil
from pathlib import Path

import pytest

from ranklaunch import api
from views.written_run import launch

STORED = Path(__file__).parent / "format-1"
RUN_ID = "format_1-20261225-150852-2e6a"
COMMANDS = ["status", "status --json", "status --watch", "logs", "metrics", "report", "checkpoint"]
COMMANDS += ["stacks", "stop", "resume", "resume --detach", "pull pulled"]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def run(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.delenv("LAUNCH_RUNS_DIR", raising=False)
    return shutil.copytree(STORED, project.folder / "runs" / "旧的 run")


def test_each_reading_command_opens_it_and_changes_nothing(run, project):
    status = json.loads(launch("status", RUN_ID, "--json").out)
    assert [status[key] for key in ("id", "state", "exit_code", "step")] == [RUN_ID, "stopped", 143, 11]
    assert status["checkpoints"] == [{"step": n, "path": f"{run}/checkpoints/{n}"} for n in (6, 11)]
    assert json.loads(launch("ls", "--json").out) == [status]
    assert "params.seed=1" in launch("ls").out
    assert "11/24" in launch("status").out and str(run) in launch("status").out
    assert "11/24" in project.launch("status", "--watch").stdout
    assert RUN_ID in launch("stop").out
    assert "not live" in launch("stacks").err

    assert "[rank 0 attempt 1 stdout] validation at step 6" in launch("logs").out
    raw = launch("logs", "--raw", "--rank", 0, "--stream", "stdout").raw
    assert raw == (STORED / "logs/attempt-1/rank-0.stdout").read_bytes()

    points = [json.loads(line) for line in (STORED / "metrics/attempt-1.jsonl").read_text().splitlines()]
    assert list(map(json.loads, launch("metrics", "--json").out.splitlines())) == points
    assert len(launch("metrics", "--csv").out.splitlines()) == 1 + len(points)
    assert "val/top1" in launch("metrics").out

    assert launch("checkpoint").out == f"{run}/checkpoints/11\n"
    launch("checkpoint", "--best", "-o", "best.ckpt")
    assert Path("best.ckpt").read_bytes() == (STORED / "checkpoints/6/model.ckpt").read_bytes()

    page = launch("report", "-o", "-").out
    assert RUN_ID in page and "validation at step 6" in page and "val/top1" in page

    assert launch("pull", f"file://{run}", "pulled").code == 0
    assert contents(Path("pulled")) | {Path("driver.lock"): b""} == contents(STORED) == contents(run)


def test_the_api_opens_it(run):
    (opened,) = api.list_runs()
    assert (opened.id, opened.wait()["state"]) == (RUN_ID, "stopped")
    assert opened.curve("loss")[11] == pytest.approx(1.2203, abs=1e-4)
    assert opened.logs(1)[0]["text"].startswith("digits: 1,514 trainable parameters")
    assert opened.checkpoint(best=True) == run / "checkpoints/6"


@pytest.mark.starts_ray
def test_it_resumes_where_it_stopped(run, project):
    project.launch("resume", run)
    status = project.status()
    assert [status[key] for key in ("state", "step", "attempts", "replicas")] == [
        "succeeded",
        24,
        2,
        "identical",
    ]
    resumed = [point for point in project.metrics("loss") if (point["attempt"], point["rank"]) == (2, 0)]
    assert [point["step"] for point in resumed] == list(range(12, 25))
    # What the version that wrote it goes on to. Other processors round differently.
    assert api.open_run(run).curve("loss")[24] == pytest.approx(0.781996, rel=1e-3)


@pytest.mark.parametrize("keeps_our_files", [True, False])
@pytest.mark.parametrize(
    "scheme", ["", "file://", "slurm://", None], ids=["folder", "mirror", "slurm", "newest"]
)
def test_every_command_refuses_a_newer_format_and_leaves_it_alone(run, scheme, keeps_our_files):
    (run / "run.json").write_text(json.dumps({"format": 2, "id": RUN_ID}))
    for name in () if keeps_our_files else ("status.json", "spec.yaml", "start.json"):
        (run / name).unlink()
    before = contents(run)
    for name, *rest in map(str.split, COMMANDS):
        reference = [] if scheme is None and name != "pull" else [f"{scheme or ''}{run}"]
        code, _, said = launch(name, *reference, *rest)
        assert code == 2 and f"{run} has run format 2" in said and "Upgrade ranklaunch" in said, (name, said)
    assert "has run format 2" in launch("ls").err
    with pytest.raises(api.InputError, match="has run format 2"):
        api.open_run(run)
    assert contents(run) == before
