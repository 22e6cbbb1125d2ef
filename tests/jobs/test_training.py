"""Recipes through the launcher, with real collectives."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from harness import ROOT, Project, weights_of

GLOBAL_BATCH = 64
WITHOUT_REDUCTION = """
from ranklaunch_worker.train.collectives import Group
from ranklaunch_worker.train.main import main
Group.average_gradients = lambda self, gradients, splits: gradients
main()
"""
READER = """
import json, sys, mindspore
for line in sys.stdin:
    weights = mindspore.load_checkpoint(line.strip())
    print(json.dumps({name: value.asnumpy().ravel().tolist() for name, value in weights.items()}), flush=True)
"""


@pytest.fixture(scope="module")
def load_weights():
    """With MindSpore's own reader, in another process so that this one stays free of it."""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", READER], stdin=pipe, stdout=pipe, text=True) as reader:

        def load(status):
            print(Path(status["checkpoints"][-1]["path"]) / "model.ckpt", file=reader.stdin, flush=True)
            loaded = json.loads(reader.stdout.readline())
            return np.concatenate([loaded[name] for name in sorted(loaded)])

        yield load


def params(ranks):
    return {"steps": 20, "batch_size": GLOBAL_BATCH // ranks, "lr": 0.1}


@pytest.fixture(scope="module")
def weights_of_one_rank(tmp_path_factory, load_weights):
    project = Project(tmp_path_factory.mktemp("one"))
    project.launch(project.spec(ranks=1, recipe="digits", params=params(1)))
    yield load_weights(project.status())
    project.close()


def test_the_quick_start_learns_and_streams_its_results(project):
    shutil.copy(ROOT / "jobs" / "digits_2p.yaml", project.folder)
    job = project.start("digits_2p.yaml", "--run-dir", "run")
    project.await_status(lambda _: (project.folder / "run/checkpoints/110/manifest.json").exists())
    assert job.poll() is None
    assert {point["rank"] for point in project.metrics("loss", "run")} == {0, 1}
    console = project.finish(job)

    status = project.status("run")
    assert (status["state"], status["exit_code"], status["replicas"]) == ("succeeded", 0, "identical")
    assert project.metrics("val/top1", "run")[-1]["value"] >= 0.95
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [330, 440]
    for expected in (
        "starting a private Ray",
        "device: cpu (MCCL)",
        "UCI",
        status["checkpoints"][-1]["path"],
    ):
        assert expected in console
    assert "DISTRIBUTED" not in console
    assert "DISTRIBUTED" in project.launch("logs", "run").stdout


@pytest.mark.in_process
@pytest.mark.slow
def test_one_global_batch_gives_the_same_weights_on_four_ranks(project, load_weights, weights_of_one_rank):
    project.launch(project.spec(ranks=4, recipe="digits", params=params(4)))
    np.testing.assert_allclose(load_weights(project.status()), weights_of_one_rank, atol=1e-5)


@pytest.mark.in_process
def test_that_comparison_fails_without_the_gradient_reduction(project, load_weights, weights_of_one_rank):
    project.launch(project.spec(run=["python", "-c", WITHOUT_REDUCTION, "digits", json.dumps(params(2))]))
    status = project.status()
    assert status["replicas"] == "diverged"
    with pytest.raises(AssertionError):
        np.testing.assert_allclose(load_weights(status), weights_of_one_rank, atol=1e-5)


@pytest.mark.slow
def test_two_jobs_started_at_once_both_reach_those_weights(project, load_weights, weights_of_one_rank):
    spec = project.spec(recipe="digits", params=params(2))
    for job in [project.start(spec, "--run-dir", name) for name in "ab"]:
        project.finish(job)
    assert weights_of(project.status("a")) == weights_of(project.status("b"))
    np.testing.assert_allclose(load_weights(project.status("a")), weights_of_one_rank, atol=1e-5)


@pytest.mark.in_process
def test_a_recipe_that_cannot_work_says_why_and_is_not_retried(project):
    spec = project.spec(ranks=1, recipe="digits", params={"batch_size": 5000}, retry={"max": 3})
    done = project.launch(spec, code=2)
    assert "batch_size" in project.status()["cause"]["message"]
    assert "Traceback" not in done.stdout + done.stderr
    assert project.status()["attempts"] == 1
