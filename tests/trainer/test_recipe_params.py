import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from ranklaunch_worker.recipes.catalog import RECIPES, check_params
from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.devices import device_for
from ranklaunch_worker.train.main import parse
from ranklaunch_worker.train.params import TrainParams
from ranklaunch_worker.train.schedules import learning_rate

ROOT = Path(__file__).parents[2]


def test_checking_parameters_imports_nothing_heavy():
    code = (
        "import sys; from ranklaunch_worker.recipes.catalog import check_params;"
        "check_params('resnet50', {'lr': 1}); assert not {'numpy', 'mindspore'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "workers", check=True)


@pytest.mark.parametrize("recipe", RECIPES)
def test_defaults_are_valid_and_documented(recipe):
    defaults = dataclasses.asdict(RECIPES[recipe].params())
    assert check_params(recipe, defaults) == []
    manual = (ROOT / "docs" / "recipes.md").read_text()
    assert [name for name in defaults if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("job", ["digits_2p", "resnet50_8p"])
def test_bundled_jobs_are_valid(job):
    spec = yaml.safe_load((ROOT / "jobs" / f"{job}.yaml").read_text())
    assert check_params(spec["recipe"], spec["params"]) == []


@pytest.mark.parametrize(
    ("recipe", "params", "name", "words"),
    [
        ("digits", {"step": 5}, "step", "did you mean 'steps'"),
        ("digits", {"zzz": 5}, "zzz", "batch_norm"),
        ("digits", {"steps": True}, "steps", "whole number"),
        ("digits", {"steps": 2.5}, "steps", "whole number"),
        ("digits", {"steps": 0}, "steps", "at least 1"),
        ("digits", {"seed": None}, "seed", "whole number"),
        ("digits", {"lr": "fast"}, "lr", "number"),
        ("digits", {"lr": float("nan")}, "lr", "finite"),
        ("digits", {"lr": float("inf")}, "lr", "finite"),
        ("digits", {"lr": 10**400}, "lr", "finite"),
        ("digits", {"dropout": 1}, "dropout", "below 1"),
        ("digits", {"batch_norm": 1}, "batch_norm", "true or false"),
        ("digits", {"schedule": "cosin"}, "schedule", "did you mean 'cosine'"),
        ("digits", {"schedule": ["cosine"]}, "schedule", "one of"),
        ("digits", {"lr_end": 1}, "lr_end", "above lr"),
        ("digits", {"lr_end": 0.01, "schedule": "constant"}, "lr_end", "no effect"),
        ("digits", {"optimizer": "adam", "momentum": 0}, "momentum", "beta1"),
        ("digits", {"batch_norm": True, "batch_size": 1}, "batch_size", "at least 2"),
        ("resnet50", {"dropout": 0.1}, "dropout", "unknown"),
        ("resnet50", {"classes": 5}, "classes", "at least 10"),
        ("resnet", {}, "recipe", "did you mean 'resnet50'"),
    ],
)
def test_a_mistake_is_named(recipe, params, name, words):
    [(found, message)] = check_params(recipe, params)
    assert found == name
    assert words in message


def test_every_mistake_is_listed():
    assert [name for name, _ in check_params("digits", {"lr": 0, "seed": 1, "width": 0})] == ["lr", "width"]


def test_an_int_is_a_fine_float():
    _, params = parse(["digits", '{"lr": 1, "steps": null}'])
    assert isinstance(params.lr, float)


@pytest.mark.parametrize("argv", [[], ["digits", "{"], ["digits", "[]"], ["digits", '{"lr": -1}']])
def test_bad_arguments_are_usage_errors(argv):
    with pytest.raises(UsageError):
        parse(argv)


@pytest.mark.parametrize(
    ("length", "steps"),
    [
        ({}, 22),
        ({"epochs": 1.5}, 33),
        ({"epochs": 0.001}, 1),
        ({"steps": 7}, 7),
        ({"steps": 7, "epochs": 3}, 7),
    ],
)
def test_length_of_a_run(length, steps):
    assert TrainParams(**length).total_steps(steps_per_epoch=22) == steps


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "constant"}, [1, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "linear", "lr_end": 0.2}, [1, 0.8, 0.6, 0.4]),
        ({"schedule": "poly"}, [1, 9 / 16, 1 / 4, 1 / 16]),
        ({"schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
        ({"warmup_steps": 2}, [0.5, 1, 1, 0.5]),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1]),
        ({"warmup_steps": 10}, [0.1, 0.2, 0.3, 0.4]),
    ],
)
def test_schedules(settings, rates):
    params = TrainParams(lr=1, **settings)
    assert [learning_rate(params, step, 4) for step in (1, 2, 3, 4)] == pytest.approx(rates, abs=1e-6)


def test_an_unknown_device_is_refused():
    with pytest.raises(UsageError, match="cpu, gpu, ascend"):
        device_for({"LAUNCH_DEVICE": "tpu"})
