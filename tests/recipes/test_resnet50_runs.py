import shutil

import numpy as np
import pytest
from tiny_resnet50 import tiny_params, write_cifar10, write_imagenet

from ranklaunch_worker.recipes.catalog import check_params
from ranklaunch_worker.session import UsageError
from trainer_run import Run, contents, job_params, model_in

SMALL = {"steps": 2, "batch_size": 4, "width": 2, "image_size": 32, "mode": "pynative"}


def train(folder, params, resume=None):
    return Run(folder, resume, recipe="resnet50").train(**params)


@pytest.fixture(scope="module")
def params(tmp_path_factory):
    return tiny_params(tmp_path_factory.mktemp("data")) | {"convention": "torch", "checkpoint_every": 2}


@pytest.fixture(scope="module")
def whole(tmp_path_factory, params):
    return train(tmp_path_factory.mktemp("whole"), params)


@pytest.mark.parametrize(
    ("job", "write", "classes", "rates"),
    [
        ("resnet50_imagenet_8p", write_imagenet, 1001, [0, 0.8 / 8]),
        ("resnet50_cifar10_8p", write_cifar10, 10, [0.01, 0.01 + 0.09 / 25]),
    ],
)
def test_a_published_job_trains_and_validates(tmp_path, job, write, classes, rates):
    # At 32x32 the last BatchNorm sees four values, and the gradients overflow float16.
    params = job_params(job, data=write(tmp_path / "data"), **SMALL | {"image_size": 128})
    run = train(tmp_path / "run", params)
    assert [run.metrics["overflow", step] for step in (1, 2)] == [0, 0]
    assert [run.metrics["lr", step] for step in (1, 2)] == pytest.approx(rates)
    assert run.metrics["loss", 1] == pytest.approx(np.log(classes), abs=0.3)
    assert 0 <= run.metrics["val/top1", 2] <= run.metrics["val/top5", 2] <= 1
    model = model_in(run.path(2))
    assert model["end_point.bias"].shape == (classes,)
    assert model["end_point.bias"].any() and model["bn1.moving_mean"].any()


def test_the_benchmark_times_each_step_and_validates_nothing(tmp_path):
    run = train(tmp_path, job_params("resnet50_benchmark", **SMALL))
    assert run.steps("batch_cost") == run.steps("ips") == [1, 2]
    assert run.steps("val/top1") == []


def test_the_first_job_trains_on_the_digits_or_on_a_folder(tmp_path):
    run = train(tmp_path, job_params("resnet50_8p", **SMALL | {"steps": 1, "validation_samples": 4}))
    assert any("UCI handwritten digits" in note for note in run.notes)
    assert run.steps("val/top1") == [1]
    assert check_params("resnet50", job_params("resnet50_8p", data="/data/imagenet")) == []


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_bytes(tmp_path, params, whole):
    resumed = train(tmp_path, params, resume=whole.path(2))
    assert resumed.steps("loss") == [3, 4]
    assert contents(resumed.path(4)) == contents(whole.path(4)) != contents(whole.path(2))


def test_the_folders_decide_the_classes(tmp_path, params, whole):
    assert model_in(whole.path(4))["end_point.bias"].shape == (3,)
    with pytest.raises(UsageError, match=r"params.classes is 2, and .* has 3"):
        train(tmp_path, params | {"classes": 2})


def test_our_own_checkpoints_remember_their_convention(tmp_path, params, whole):
    with pytest.raises(UsageError, match=r"Set params.convention to torch"):
        train(tmp_path, params | {"convention": "zoo", "pretrained": whole.path(4)})
    with pytest.raises(UsageError, match="holds torch_convention"):
        train(tmp_path, params | {"convention": "zoo"}, resume=whole.path(2))


def test_evaluating_needs_only_val(tmp_path, params, whole):
    shutil.copytree(f"{params['data']}/val", tmp_path / "val")
    run = train(tmp_path, params | {"data": tmp_path, "evaluate": True, "pretrained": whole.path(4)})
    assert run.metrics == {("val/top1", 0): whole.metrics["val/top1", 4], ("val/top5", 0): 1}


def test_validation_may_have_an_image_size_of_its_own(params):
    from ranklaunch_worker.recipes.resnet50.recipe import ResNet50

    recipe = ResNet50(ResNet50.Params.parse(params | {"validation_image_size": 48}))
    assert recipe.training_data().sample(0, None)[1].shape == (3, 32, 32)
    assert recipe.validation_data().sample(0, None)[1].shape == (3, 48, 48)


@pytest.mark.parametrize("dataset", ["imagenet", "cifar10"])
def test_a_missing_data_set_is_refused(tmp_path, dataset):
    with pytest.raises(UsageError, match=f"{tmp_path}/nowhere does not exist. Expected"):
        train(tmp_path, SMALL | {"dataset": dataset, "data": tmp_path / "nowhere"})
