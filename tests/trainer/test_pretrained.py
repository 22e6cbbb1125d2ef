"""Starting from a file, and evaluating one."""

import numpy as np
import pytest
import safetensors.numpy

from ranklaunch_worker.session import UsageError
from trainer_run import Run, model_in

NET = {"mode": "pynative", "batch_norm": True}
UNMOVED = {**NET, "steps": 1, "warmup": 1, "seed": 5}  # the first rate of a warm-up is zero


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("trained")).train(**NET, steps=10)


def save_as_ckpt(weights, path):
    import mindspore as ms

    ms.save_checkpoint(
        [{"name": name, "data": ms.Tensor(value)} for name, value in weights.items()], str(path)
    )


def taken_over(run, trained):
    theirs = model_in(trained.path(10))
    ours = model_in(run.path(1))
    return {
        name.split(".")[0]
        for name in ours
        if name.endswith("weight") and np.array_equal(ours[name], theirs[name])
    }


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("net.ckpt", save_as_ckpt),
        ("net.safetensors", safetensors.numpy.save_file),
        ("net.npz", lambda weights, path: np.savez(path, **weights)),
    ],
)
def test_evaluating_a_file_gives_its_score_and_reads_no_training_data(
    trained, tmp_path, monkeypatch, name, save
):
    from ranklaunch_worker.recipes.digits.recipe import Digits
    from ranklaunch_worker.train import optimizers

    weights = {f"network.inner.{name}": value for name, value in model_in(trained.path(10)).items()}
    weights |= {f"moments.{name}": value * 0 for name, value in weights.items()}
    save(weights, tmp_path / name)
    monkeypatch.setattr(Digits, "training_data", None)
    monkeypatch.setattr(optimizers, "build", None)
    run = Run(tmp_path).train(**NET, evaluate=True, pretrained=tmp_path / name)
    assert run.events == [("val/top1", 0), ("val/top5", 0)]
    assert run.metrics["val/top1", 0] == trained.metrics["val/top1", 10]
    assert run.notes == [f"pretrained: 12 of the net's 12 tensors come from {tmp_path / name}"]


def test_evaluating_scores_the_named_weights_whatever_checkpoint_lies_around(trained, tmp_path):
    other = Run(tmp_path).train(**UNMOVED)
    run = Run(tmp_path, resume=other.path(1)).train(**NET, evaluate=True, pretrained=trained.path(10))
    assert run.metrics["val/top1", 0] == trained.metrics["val/top1", 10]


@pytest.mark.parametrize(
    ("choice", "layers"),
    [
        ({}, {"fc1", "fc2", "head"}),
        ({"pretrained_skip": ["head"]}, {"fc1", "fc2"}),
        ({"pretrained_only": ["fc", "bn"], "pretrained_skip": ["fc2"]}, {"fc1"}),
    ],
)
def test_only_the_chosen_weights_are_loaded(trained, tmp_path, choice, layers):
    run = Run(tmp_path).train(**UNMOVED, pretrained=trained.path(10), **choice)
    assert taken_over(run, trained) == layers


def test_what_is_missing_or_left_over_is_listed(trained, tmp_path):
    weights = {name.replace("head", "fc3"): value for name, value in model_in(trained.path(10)).items()}
    np.savez(tmp_path / "other.npz", **weights)
    run = Run(tmp_path).train(**UNMOVED, pretrained=tmp_path / "other.npz")
    assert "pretrained: 2 missing from the file, so they start anew: head.weight, head.bias" in run.notes
    assert "pretrained: 2 in the file but not in the net: fc3.weight, fc3.bias" in run.notes


def test_a_folder_gives_its_latest_checkpoint_whatever_the_files_times(trained, tmp_path):
    save_as_ckpt(model_in(trained.path(10)), tmp_path / "net-10_625.ckpt")
    (tmp_path / "net-9_625.ckpt").write_bytes(b"")
    assert taken_over(Run(tmp_path).train(**UNMOVED, pretrained=tmp_path), trained) == {"fc1", "fc2", "head"}


def test_a_resumed_run_does_not_need_the_file_again(trained, tmp_path):
    run = Run(tmp_path, resume=trained.path(10)).train(**NET, steps=11, pretrained="gone.ckpt")
    assert run.steps("loss") == [11]


@pytest.mark.parametrize(
    ("file", "params", "words"),
    [
        ("absent.ckpt", {}, "does not exist"),
        ("", {}, "holds no .ckpt"),
        ("files/net.pth", {}, "Give a file ending in"),
        ("files/torn.ckpt", {}, "is damaged"),
        ("files/torn.safetensors", {}, "is damaged"),
        ("files/foreign.npz", {}, "none of this net's weights. It holds conv.weight"),
        (
            "files/good.ckpt",
            {"width": 8},
            r"fc1.weight has the shape .* set params.pretrained_skip to \[fc1, ",
        ),
        ("files/good.ckpt", {"pretrained_skip": ["tail"]}, "no name begins with 'tail'. They begin with fc1"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(trained, tmp_path, file, params, words):
    good = (trained.path(10) / "model.ckpt").read_bytes()
    (tmp_path / "files").mkdir()
    for name, data in {
        "good.ckpt": good,
        "net.pth": good,
        "torn.ckpt": good[:999],
        "torn.safetensors": b"x",
    }.items():
        (tmp_path / "files" / name).write_bytes(data)
    np.savez(tmp_path / "files" / "foreign.npz", **{"conv.weight": np.ones(3)})
    with pytest.raises(UsageError, match=words):
        Run(tmp_path).train(**UNMOVED, pretrained=tmp_path / file, **params)
