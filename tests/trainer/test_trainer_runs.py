"""The real trainer on one rank. MindSpore is imported inside the tests, so that collecting stays quick."""

import itertools
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ranklaunch_worker as job
from ranklaunch_worker.recipes import uci_digits
from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.data import Loader
from trainer_run import Run, batch_of, contents, model_in

STATEFUL = {"steps": 9, "checkpoint_every": 4, "batch_norm": True, "dropout": 0.3, "warmup": 2}
FILES = ["model.ckpt", "optimizers.npz", "statistics.npy", "trainer.json"]


def spoil_batches(monkeypatch, steps):
    real = Loader.sample

    def sample(self, step, index):
        labels, pixels, mask = real(self, step, index)
        return (labels, pixels * np.nan, mask * np.nan) if step in steps else (labels, pixels, mask)

    monkeypatch.setattr(Loader, "sample", sample)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("undisturbed")).train(**STATEFUL)


def test_it_learns_the_digits(tmp_path):
    run = Run(tmp_path).train(steps=330, batch_size=64)
    assert run.metrics["val/top1", 330] >= 0.95


def test_what_is_reported_and_saved(undisturbed):
    assert undisturbed.steps("loss") == undisturbed.steps("lr") == list(range(1, 10))
    assert undisturbed.steps("checkpoint") == [4, 8, 9]
    assert undisturbed.events[-3:] == [("val/top1", 9), ("val/top5", 9), ("checkpoint", 9)]
    assert sorted(contents(undisturbed.path(9))) == FILES
    assert {"fc1.weight", "bn1.gamma", "bn2.moving_mean", "head.bias"} < model_in(undisturbed.path(9)).keys()


def test_loss_update_and_score_agree_with_numpy(tmp_path):
    from ranklaunch_worker.recipes.digits.data import Pixels

    run = Run(tmp_path).train(
        steps=2, checkpoint_every=1, lr=0.2, momentum=0.5, weight_decay=0.1, loss_scale=128
    )
    before, after = model_in(run.path(1)), model_in(run.path(2))

    def forward(model, x):
        for layer in ("fc1", "fc2"):
            x = np.maximum(x @ model[f"{layer}.weight"].T + model[f"{layer}.bias"], 0)
        return x, x @ model["head.weight"].T + model["head.bias"]

    training, held_out = uci_digits.load()
    labels, pixels = batch_of(Loader(Pixels(training, 64, 0), 32, 0, 0, 1), 2)
    hidden, logits = forward(before, pixels)
    chances = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    assert run.metrics["loss", 2] == pytest.approx(-np.log(chances[np.arange(32), labels]).mean(), rel=1e-5)

    error = (chances - np.eye(10)[labels]) / 32
    gradients = {
        "head.weight": error.T @ hidden + 0.1 * before["head.weight"],
        "head.bias": error.sum(axis=0),
    }
    with np.load(run.path(1) / "optimizers.npz") as moments:
        for name, gradient in gradients.items():
            velocity = 0.5 * moments[f"main/moments.{name}"] + gradient
            np.testing.assert_allclose(after[name], before[name] - 0.1 * velocity, atol=1e-6)

    guesses = forward(after, held_out.images.reshape(-1, 64))[1].argmax(axis=1)
    assert run.metrics["val/top1", 2] == pytest.approx((guesses == held_out.labels).mean())


def test_a_new_process_resumes_exactly(undisturbed, tmp_path):
    environment = {
        **os.environ,
        "PYTHONPATH": str(Path(job.__file__).parents[1]),
        "LAUNCH_CHECKPOINT": str(undisturbed.path(4)),
    }
    command = [sys.executable, "-m", "ranklaunch_worker.train", "digits", json.dumps(STATEFUL)]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)
    assert not (tmp_path / "checkpoints" / "4").exists()
    resumed = contents(tmp_path / "checkpoints" / "9")
    assert {name: resumed[name] for name in FILES} == contents(undisturbed.path(9))


@pytest.mark.parametrize(
    "extra", [{"optimizer": "adam", "lr": 0.01}, {"mode": "pynative", "loss_scale": 100}]
)
def test_a_stopped_run_resumes_exactly(tmp_path, extra):
    whole = Run(tmp_path / "whole").train(**STATEFUL, **extra)
    stopped = Run(tmp_path / "stopped", stop_at=3).train(**STATEFUL, **extra)
    assert stopped.events[-1] == ("checkpoint", 3)
    assert stopped.digest not in (None, whole.digest)
    resumed = Run(tmp_path / "resumed", resume=stopped.path(3)).train(**STATEFUL, **extra)
    assert resumed.steps("loss") == list(range(4, 10))
    assert contents(resumed.path(9)) == contents(whole.path(9))


@pytest.mark.parametrize("mode", ["graph", "pynative"])
def test_validation_does_not_change_training(tmp_path, mode):
    rarely = Run(tmp_path / "rarely").train(**STATEFUL, mode=mode)
    often = Run(tmp_path / "often").train(**STATEFUL, mode=mode, validate_every=2)
    assert often.steps("val/top1") == [2, 4, 6, 8, 9]
    assert often.metrics["val/top1", 9] == rarely.metrics["val/top1", 9]
    assert contents(often.path(9)) == contents(rarely.path(9))


def test_resuming_a_finished_run_only_validates(undisturbed, tmp_path):
    run = Run(tmp_path, resume=undisturbed.path(9)).train(**STATEFUL)
    assert run.metrics == {key: value for key, value in undisturbed.metrics.items() if "val/" in key[0]}
    assert run.digest == undisturbed.digest


def test_more_steps_go_on(undisturbed, tmp_path):
    run = Run(tmp_path, resume=undisturbed.path(9)).train(**{**STATEFUL, "steps": 11})
    assert run.steps("loss") == [10, 11]
    assert any("9 in the checkpoint, 11 now" in note for note in run.notes)


def altered(folder, copy, name, change):
    copy.mkdir()
    for file, data in contents(folder).items():
        (copy / file).write_bytes(change(data) if file == name else data)
    return copy


def test_another_world_size_starts_from_rank_0s_statistics(undisturbed, tmp_path):
    def two_ranks(data):
        return json.dumps({**json.loads(data), "world_size": 2}).encode()

    folder = altered(undisturbed.path(4), tmp_path / "wide", "trainer.json", two_ranks)
    [row] = np.load(folder / "statistics.npy")
    np.save(folder / "statistics.npy", [row, row + 1])
    run = Run(tmp_path, resume=folder).train(**STATEFUL)
    assert contents(run.path(9)) == contents(undisturbed.path(9))
    assert any("rank 0's BatchNorm" in note for note in run.notes)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"width": 32}, "has shape"),
        ({"batch_norm": False}, "it holds bn1"),
        ({"optimizer": "adam"}, "not adam"),
    ],
)
def test_a_checkpoint_of_another_job_is_refused(undisturbed, tmp_path, change, words):
    with pytest.raises(UsageError, match=words):
        Run(tmp_path, resume=undisturbed.path(4)).train(**{**STATEFUL, **change})


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("model.ckpt", lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:], "damaged"),
        ("model.ckpt", lambda data: data[:999], "damaged"),
        ("optimizers.npz", lambda data: data[:999], "damaged"),
        ("statistics.npy", lambda data: b"", "damaged"),
        ("trainer.json", lambda data: b'{"format": 2}', "has format 2"),
    ],
)
def test_an_unreadable_checkpoint_is_refused(undisturbed, tmp_path, name, change, words):
    with pytest.raises(UsageError, match=words):
        Run(tmp_path, resume=altered(undisturbed.path(4), tmp_path / "bad", name, change)).train(**STATEFUL)


def test_one_bad_batch_is_skipped_without_a_trace(undisturbed, tmp_path, monkeypatch):
    spoil_batches(monkeypatch, {4})
    run = Run(tmp_path).train(**STATEFUL)
    assert math.isnan(run.metrics["loss", 4])
    assert run.steps("checkpoint") == [8, 9]
    assert all(np.isfinite(value).all() for value in model_in(run.path(9)).values())


@pytest.mark.parametrize(("steps", "last"), [(20, 10), (7, 7)])
def test_a_loss_that_stays_non_finite_fails_and_is_never_saved(tmp_path, monkeypatch, steps, last):
    spoil_batches(monkeypatch, range(6, 21))
    run = Run(tmp_path)
    with pytest.raises(FloatingPointError, match="since step 6"):
        run.train(**{**STATEFUL, "steps": steps})
    assert run.steps("loss")[-1] == last
    assert run.steps("checkpoint") == [4]


def test_weights_that_overflowed_are_never_saved(tmp_path):
    run = Run(tmp_path)
    with pytest.raises(FloatingPointError, match="after step 1"):
        run.train(steps=3, checkpoint_every=1, lr=1e38, weight_decay=1e6)
    assert run.steps("checkpoint") == []


@pytest.mark.parametrize(
    ("device", "target", "backend"),
    [(None, "CPU", "mccl"), ("cpu", "CPU", "mccl"), ("gpu", "GPU", "nccl"), ("ascend", "Ascend", "hccl")],
)
def test_the_backend_follows_the_device(monkeypatch, device, target, backend):
    from ranklaunch_worker.train import collectives

    asked = []
    monkeypatch.setattr(collectives.ms, "set_device", asked.append)
    monkeypatch.setattr(collectives.communication, "init", asked.append)
    monkeypatch.setattr(collectives.communication, "get_rank", lambda: 1)
    monkeypatch.setattr(collectives.communication, "get_group_size", lambda: 2)
    collectives.connect({"RANK_SIZE": "2", **({"LAUNCH_DEVICE": device} if device else {})})
    assert asked == [target, backend]


@pytest.mark.parametrize("on_cpu", [True, False], ids=["numpy", "operators"])
def test_both_ways_of_joining_tensors(monkeypatch, on_cpu):
    import mindspore

    from ranklaunch_worker.train import tensors

    monkeypatch.setattr(tensors, "on_cpu", lambda: on_cpu)
    arrays = [np.arange(6, dtype=np.float32).reshape(2, 3), np.array(8, np.float32)]
    parts = [mindspore.Tensor(array) for array in arrays]
    halves = tensors.unflatten(tensors.flatten(parts), [(2, 3), ()], divisor=2)
    assert [half.asnumpy().tolist() for half in halves] == [(array / 2).tolist() for array in arrays]
    assert tensors.all_finite([*parts, mindspore.Tensor([1], mindspore.int32)])
    assert not tensors.all_finite([*parts, mindspore.Tensor([np.inf], mindspore.float32)])


def test_label_smoothing():
    import mindspore

    from ranklaunch_worker.recipes.classification import Classifier

    chances = np.array([[0.5, 0.3, 0.2]], np.float32)

    class Smoothed(Classifier):
        training_data = None

    loss = Smoothed(mindspore.nn.Identity(), classes=3, label_smoothing=0.1).loss(
        mindspore.Tensor([1], mindspore.int32), mindspore.Tensor(np.log(chances))
    )
    assert float(loss) == pytest.approx(-np.log(chances[0]) @ [0.05, 0.9, 0.05], rel=1e-5)


def test_a_stop_during_a_validation_saves_at_once_and_resumes_exactly(undisturbed, tmp_path):
    calls = itertools.count(1)
    stopped = Run(tmp_path / "stopped")
    stopped.should_stop = lambda: next(calls) >= 5  # two steps, then the third batch of 12
    stopped.train(**STATEFUL, validate_every=3)
    assert (stopped.steps("val/top1"), stopped.events[-1], next(calls)) == ([], ("checkpoint", 3), 7)
    resumed = Run(tmp_path / "resumed", resume=stopped.path(3)).train(**STATEFUL)
    assert contents(resumed.path(9)) == contents(undisturbed.path(9))


@pytest.mark.parametrize("batch_size", [179, 718])
def test_with_another_global_batch_a_run_in_epochs_goes_on_at_its_epoch(tmp_path, batch_size):
    params = {"epochs": 4, "mode": "pynative", "checkpoint_every": "0.5 epochs", "schedule": "linear"}
    first = Run(tmp_path / "first", stop_at=10).train(**params, batch_size=359)  # 2.5 epochs of 4 steps
    second = Run(tmp_path / "second", resume=first.path(10)).train(**params, batch_size=batch_size)
    assert second.metrics["lr", 11] == pytest.approx(0.1 * 1.5 / 4)
    last_step = 10 + round(1.5 * (1437 // batch_size))
    assert second.steps("loss")[-1] == last_step
    middle = second.path(second.steps("checkpoint")[0])
    third = Run(tmp_path / "third", resume=middle).train(**params, batch_size=batch_size)
    assert contents(third.path(last_step)) == contents(second.path(last_step))


def test_ranks_with_different_data_are_refused(monkeypatch):
    from ranklaunch_worker.train.collectives import Group

    monkeypatch.setattr(Group, "gather", lambda self, own: np.array([own, own, own - [0, 1]], np.float32))
    with pytest.raises(UsageError, match="20,000,001 samples on rank 0 and 20,000,000 on rank 2"):
        Group(0, 3).check_equal_size(20_000_001, "the training data")
