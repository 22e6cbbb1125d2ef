"""A user's recipe, as module:Class: in this process, and as the launcher checks it."""

import shutil
import sys

import numpy as np
import pytest

from harness import PROGRAMS, ROOT
from ranklaunch.errors import InputError
from ranklaunch.spec.loading import load_spec
from ranklaunch_worker.recipes.catalog import check_params
from ranklaunch_worker.session import UsageError
from trainer_run import Run, contents, job_params

FAULTY = """
from ranklaunch_worker.train import Recipe, TrainParams, Arrays, Goal
import numpy as np
from mindspore import nn

class Plain: ...
class Lossless(Recipe):
    def training_data(self): return Arrays(np.ones((40, 1)))
class Netless(Lossless):
    def __init__(self, params): ...
    def loss(self, x): return self.net(x).mean()
class Undecorated(Netless):
    class Params(TrainParams):
        width: int = 3
class Bare(Netless):
    def __init__(self, params): self.net = nn.SequentialCell(nn.Dense(1, 1), nn.Dropout(p=0.5))
class Unscored(Bare):
    def validation_data(self): return self.training_data()
class Twins(Bare):
    names = "first", "second"
    def __init__(self, params):
        self.net = nn.SequentialCell(nn.Dense(1, 1), nn.Dense(1, 1))
        self.net[0].bias.requires_grad = False
    def goals(self): return [Goal(name, net, self.loss) for name, net in zip(self.names, self.net)]
class Namesakes(Twins):
    names = "same", "same"
"""


@pytest.fixture
def importable(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY)
    for folder in (tmp_path, PROGRAMS, ROOT / "jobs" / "own_recipe"):
        monkeypatch.syspath_prepend(folder)


@pytest.mark.slow
def test_the_example_learns_and_resumes_exactly(importable, tmp_path):
    params = job_params("own_recipe_2p", epochs=3, checkpoint_every="2 epochs")
    whole = Run(tmp_path / "whole", recipe="denoiser:Denoiser").train(**params)
    assert whole.metrics["val/mse", 138] < 0.09 / 2
    stopped = Run(tmp_path / "stopped", stop_at=50, recipe="denoiser:Denoiser").train(**params)
    resumed = Run(tmp_path / "resumed", resume=stopped.path(50), recipe="denoiser:Denoiser").train(**params)
    assert contents(resumed.path(138)) == contents(whole.path(138))


def test_validation_can_be_capped_and_images_drawn_in_between(importable, tmp_path):
    (tmp_path / "numbers.txt").write_text("1 2 3 4 5 6 7")
    params = {"steps": 3, "batch_size": 2, "validation_samples": 5, "sample_images": 2, "images_every": 2}
    run = Run(tmp_path, recipe="counting_recipe:Counting").train(**params, numbers=tmp_path / "numbers.txt")
    assert (run.steps("val/all/count"), run.metrics["val/all/doubled", 3]) == ([3], 30)
    drawn = {key: int(image[0, 0]) for key, image in run.images.items()}
    assert drawn == {
        (name, step): n for name, n in (("all/0", 1), ("all/1", 2), ("one/0", 1)) for step in (2, 3)
    }


@pytest.mark.parametrize(
    ("recipe", "params", "words"),
    [
        ("absent:Net", {}, "Put absent.py in the workdir"),
        ("faulty.py:Bare", {}, "Leave out the .py"),
        ("models/net.py", {}, "write models.net:Net"),
        ("faulty:Bar", {}, "did you mean 'Bare'"),
        ("faulty:Plain", {}, "must be a subclass"),
        ("faulty:Lossless", {}, "lacks loss"),
        ("faulty:Undecorated", {}, "@dataclass"),
        ("denoiser:Denoiser", {"width": 0.5}, "must be a whole number"),
        ("denoiser:Denoiser", {"noise": "loud"}, "must be a finite number"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(importable, recipe, params, words):
    [(_, message)] = check_params(recipe, params)
    assert words in message


@pytest.mark.parametrize(
    ("recipe", "params", "words"),
    [
        ("faulty:Netless", {}, "set self.net"),
        ("faulty:Bare", {"validate_every": 1}, "needs validation data"),
        ("faulty:Unscored", {}, "needs predict"),
        ("faulty:Namesakes", {}, "each with its own name"),
        ("denoiser:Denoiser", {"warmup": "2 epochs", "decay_epochs": 1}, "ends within the warm-up"),
        ("denoiser:Denoiser", {"sample_images": 1}, "write picture"),
    ],
)
def test_what_a_recipe_cannot_do_is_refused_before_training(importable, tmp_path, recipe, params, words):
    with pytest.raises(UsageError, match=words):
        Run(tmp_path, recipe=recipe).train(**params)


def test_validation_is_optional_and_dropout_gets_a_warning(importable, tmp_path):
    run = Run(tmp_path, recipe="faulty:Bare").train(steps=1, mode="pynative")
    assert run.steps("checkpoint") == [1]
    assert any("nn.Dropout cannot be repeated" in note for note in run.notes)


def test_two_nets_report_two_losses_and_frozen_weights_are_stored_once(importable, tmp_path):
    run = Run(tmp_path, recipe="faulty:Twins").train(steps=1, mode="pynative")
    assert run.metrics["loss", 1] < run.metrics["loss/first", 1]
    assert np.load(run.path(1) / "statistics.npy").size == 0


def test_loading_the_spec_asks_the_ranks_python_about_the_params(tmp_path):
    shutil.copy(PROGRAMS / "counting_recipe.py", tmp_path)
    spec = tmp_path / "job.yaml"
    spec.write_text(f"recipe: counting_recipe:Counting\npython: {sys.executable}\nparams:\n  numbrs: x\n")
    with pytest.raises(
        InputError, match=r"job.yaml:4.*params.numbrs: unknown parameter; did you mean 'numbers'"
    ):
        load_spec(spec)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["counting_recipe.py", "job.yaml"]


def test_a_missing_module_is_left_to_the_ranks_if_setup_may_bring_it(tmp_path):
    spec = tmp_path / "job.yaml"
    spec.write_text("recipe: absent:Net\n")
    with pytest.raises(InputError, match="recipe: there is no module absent"):
        load_spec(spec)
    assert load_spec(spec, ["setup=export PYTHONPATH=elsewhere"]).recipe == "absent:Net"
