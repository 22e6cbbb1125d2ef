import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given

from fuzzing import SEEDED, damaged
from ranklaunch.errors import InputError
from ranklaunch.spec.loading import load_spec
from ranklaunch.spec.recipes import reads_workdir
from ranklaunch.spec.rules import unused_values
from ranklaunch_worker.recipes.catalog import RECIPES, check_params, params_class
from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.devices import device_for
from ranklaunch_worker.train.main import parse
from ranklaunch_worker.train.options import in_steps
from ranklaunch_worker.train.params import TrainParams

ROOT = Path(__file__).parents[2]


def test_checking_parameters_imports_nothing_heavy():
    code = (
        "import sys; from ranklaunch_worker.recipes.catalog import check_params;"
        f"[check_params(name, dict(lr=1)) for name in {list(RECIPES)}];"
        "assert not {'numpy', 'mindspore', 'PIL'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "workers", check=True)


@pytest.mark.parametrize("recipe", RECIPES)
def test_defaults_are_valid_and_documented(recipe):
    defaults = dataclasses.asdict(params_class(recipe)())
    assert check_params(recipe, defaults) == []
    pages = [ROOT / "docs/recipes/index.md", *(ROOT / "docs" / "recipes").glob(f"{recipe}.md")]
    manual = "".join(page.read_text() for page in pages)
    assert [name for name in defaults if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("job", sorted((ROOT / "jobs").glob("*.yaml")), ids=lambda job: job.stem)
def test_bundled_jobs_are_valid(job):
    spec = load_spec(job)
    assert (spec.name, unused_values(spec)) == (job.stem, [])


@pytest.mark.parametrize(
    ("fields", "needs_workdir"),
    [
        ("params: {lr: 1}", False),
        ("params: {pretrained: /models/net.ckpt}", False),
        ("params: {pretrained: net.ckpt}", True),
        ("params: {pretrained: '${inputs.net}'}\ninputs: {net: 's3://models/net.ckpt'}", False),
        ("params: {pretrained: '${inputs.net}'}\ninputs: {net: net.ckpt}", True),
    ],
)
def test_a_built_in_recipe_takes_its_workdir_along_only_for_a_file_in_it(tmp_path, fields, needs_workdir):
    assert reads_workdir(load_spec(tmp_path / "job.yaml", text=f"recipe: digits\n{fields}")) == needs_workdir


def test_an_input_that_a_parameter_names_must_exist(tmp_path):
    text = "recipe: digits\nparams: {pretrained: '${inputs.nett}'}\ninputs: {net: /models}"
    with pytest.raises(InputError, match=r"params.pretrained: .* Did you mean inputs.net"):
        load_spec(tmp_path / "job.yaml", text=text)


@pytest.mark.parametrize(
    ("recipe", "params", "name", "words"),
    [
        ("digits", {"step": 5}, "step", "did you mean 'steps'"),
        ("digits", {"zzz": 5}, "zzz", "batch_norm"),
        ("digits", {"steps": True}, "steps", "whole number"),
        ("digits", {"steps": 2.5}, "steps", "whole number"),
        ("digits", {"steps": 0}, "steps", "at least 1"),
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
        ("digits", {"optimizer": "adam", "momentum": 0}, "momentum", "above 0"),
        ("digits", {"beta2": 0.9}, "beta2", "no effect without optimizer: adam"),
        ("digits", {"warmup": "2 days"}, "warmup", "'2 epochs'"),
        ("digits", {"warmup": 2, "schedule": "step"}, "warmup", "no effect"),
        ("digits", {"lr_init": 0.001}, "lr_init", "no effect without warmup"),
        ("digits", {"schedule": "multistep"}, "milestones", "is missing"),
        ("digits", {"profile": [20, 10]}, "profile", "2 rising whole numbers"),
        ("digits", {"pretrained": "s3://models/net.ckpt"}, "pretrained", "${inputs.NAME}"),
        ("digits", {"pretrained_skip": ["head"]}, "pretrained_skip", "no effect without pretrained"),
        ("digits", {"evaluate": True}, "evaluate", "set pretrained"),
        ("digits", {"groups": [{"lr": 1}]}, "groups", "needs match"),
        ("digits", {"groups": [{"match": "a", "steps": 1}]}, "groups", "cannot set steps"),
        ("digits", {"groups": [{"match": "a", "lr": -1}]}, "groups", "group 1: lr must be"),
        ("digits", {"groups": [{"match": "a", "power": 1}]}, "groups", "power has no effect"),
        ("digits", {"batch_norm": True, "batch_size": 1}, "batch_size", "at least 2"),
        ("resnet50", {"dropout": 0.1}, "dropout", "unknown"),
        ("resnet", {}, "recipe", "did you mean 'resnet50'"),
    ],
)
def test_a_mistake_is_named(recipe, params, name, words):
    [(found, message)] = check_params(recipe, params)
    assert found == name
    assert words in message


def test_every_mistake_is_listed():
    assert [name for name, _ in check_params("digits", {"lr": 0, "seed": 1, "width": 0})] == ["lr", "width"]


def test_fixed_words_are_taken_in_any_letter_case():
    name, params = parse(["ResNet50", '{"optimizer": "SGD", "amp": "o2", "schedule": "Cosine"}'])
    assert (name, params.optimizer, params.amp, params.schedule) == ("resnet50", "sgd", "O2", "cosine")
    assert params.of_group({"match": "a", "schedule": "POLY"}).schedule == "poly"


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


def test_a_plain_field_that_changes_a_default_keeps_its_rule():
    @dataclasses.dataclass(frozen=True)
    class Own(TrainParams):
        optimizer: str = "adam"
        checkpoint_every: int = 10

    assert Own.check({"checkpoint_every": "1 epoch"}) == []
    assert "did you mean 'adam'" in Own.check({"optimizer": "adamw"})[0][1]


def test_an_unknown_device_is_refused():
    with pytest.raises(UsageError, match="cpu, gpu, ascend"):
        device_for({"LAUNCH_DEVICE": "tpu"})


@SEEDED
@given(damaged("2.5 epochs", [*".e-9"]))
def test_any_span_is_a_number_of_steps_or_refused(text):
    assert check_params("digits", {"warmup": text}) or in_steps(text, 10) >= 0
