"""Optimizers, precision and the other options of the trainer, on the digits."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest

from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.loss_scale import LossScale
from ranklaunch_worker.train.progress import Progress
from trainer_run import Run, contents, model_in

QUICK = {"steps": 4, "mode": "pynative", "schedule": "constant", "checkpoint_every": 1}


def assert_same_weights(one, other, tolerance=1e-6):
    expected = model_in(other)
    for name, value in model_in(one).items():
        np.testing.assert_allclose(value, expected[name], atol=tolerance, err_msg=name)


def momentum_rule(weight, gradient, state, step, is_decayed):
    state["v"] = 0.8 * state.get("v", 0) + gradient + 0.1 * is_decayed * weight
    return weight - 0.5 * state["v"]


def adam_rule(weight, gradient, state, step, is_decayed):
    gradient = gradient + 0.1 * is_decayed * weight
    state["m"] = 0.8 * state.get("m", 0) + 0.2 * gradient
    state["v"] = 0.9 * state.get("v", 0) + 0.1 * gradient**2
    return weight - 0.5 * (state["m"] / (1 - 0.8**step)) / np.sqrt(state["v"] / (1 - 0.9**step))


def lars_rule(weight, gradient, state, step, is_decayed):
    size, slope = np.linalg.norm(weight), np.linalg.norm(gradient)
    if is_decayed:
        trust = 0.02 * size / (slope + 0.1 * size) if size else 1
        gradient = trust * (gradient + 0.1 * weight)
    return momentum_rule(weight, gradient, state, step, is_decayed=False)


@pytest.mark.parametrize(
    ("settings", "rule"),
    [
        ({"optimizer": "momentum"}, momentum_rule),
        ({"optimizer": "sgd"}, momentum_rule),
        ({"optimizer": "adam", "beta2": 0.9}, adam_rule),
        ({"optimizer": "lars", "lars_coefficient": 0.02}, lars_rule),
    ],
)
def test_an_optimizer_agrees_with_numpy(settings, rule):
    import mindspore as ms

    from ranklaunch_worker.train import TrainParams, optimizers
    from ranklaunch_worker.train.schedules import Course

    rng = np.random.default_rng(0)
    values = {name: rng.normal(size=(3, 2)) for name in ("a.bias", "a.weight", "b.gamma")}
    values["b.weight"] = np.zeros((3, 2))
    params = TrainParams(lr=0.5, momentum=0.8, weight_decay=0.1, schedule="constant", **settings)
    weights = [ms.Parameter(ms.Tensor(value, ms.float32), name) for name, value in values.items()]
    [optimizer] = optimizers.build(weights, Course(params, 3, 1))
    states = {name: {} for name in values}
    for step in (1, 2, 3):
        gradients = {name: rng.normal(size=(3, 2)) for name in values}
        optimizer.apply([ms.Tensor(gradients[w.name], ms.float32) for w in optimizer.weights], step)
        for weight in weights:
            name = weight.name
            values[name] = rule(values[name], gradients[name], states[name], step, name.endswith("weight"))
            np.testing.assert_allclose(weight.asnumpy(), values[name], atol=2e-5, err_msg=name)


def test_a_group_has_its_own_rate_and_schedule_and_resumes_exactly(tmp_path):
    params = {**QUICK, "groups": [{"match": "fc1", "lr": 1e-4, "schedule": "linear", "weight_decay": 0}]}
    run = Run(tmp_path / "grouped").train(**params)
    assert [run.metrics["lr/fc1", step] for step in (1, 3)] == pytest.approx([1e-4, 5e-5])
    assert run.metrics["lr", 3] == 0.1
    before, after = model_in(run.path(1)), model_in(run.path(2))
    with np.load(run.path(2) / "optimizers.npz") as moments:
        for name, owner, rate in (("fc1.weight", "main.fc1", 7.5e-5), ("fc2.weight", "main", 0.1)):
            expected = before[name] - rate * moments[f"{owner}/moments.{name}"]
            np.testing.assert_allclose(after[name], expected, atol=1e-7)
    resumed = Run(tmp_path / "resumed", resume=run.path(2)).train(**params)
    assert contents(resumed.path(4)) == contents(run.path(4))


@pytest.mark.parametrize("matches", [["backbone"], ["fc", "fc1"], ["fc1", "fc1"]])
def test_a_group_that_gets_no_weight_is_refused(tmp_path, matches):
    with pytest.raises(UsageError, match=f"'{matches[-1]}' matches no weight .* fc1, fc2, head"):
        Run(tmp_path).train(**QUICK, groups=[{"match": match} for match in matches])


def test_accumulating_gives_the_weights_of_one_large_batch(tmp_path):
    whole = Run(tmp_path / "whole").train(**QUICK, dropout=0.3, batch_size=48)
    pieces = Run(tmp_path / "pieces").train(
        **QUICK, dropout=0.3, batch_size=16, accumulate=3, reader_threads=2
    )
    assert pieces.metrics["loss", 4] == pytest.approx(whole.metrics["loss", 4], rel=1e-5)
    assert_same_weights(pieces.path(4), whole.path(4))


@pytest.mark.parametrize(("amp", "mode"), [("O2", "graph"), ("O3", "pynative")])
def test_mixed_precision_rounds_differently_but_trains_alike(tmp_path, amp, mode):
    params = {**QUICK, "mode": mode, "batch_norm": True, "lr": 0.01}
    full = Run(tmp_path / "full").train(**params)
    mixed = Run(tmp_path / "mixed").train(**params, amp=amp, loss_scale=1024)
    assert 1e-7 < abs(mixed.metrics["loss", 1] - full.metrics["loss", 1]) < 1e-2
    assert {value.dtype for value in model_in(mixed.path(4)).values()} == {np.dtype(np.float32)}
    assert_same_weights(mixed.path(4), full.path(4), tolerance=5e-3)


def test_a_dynamic_scale_gives_way_to_real_overflows_and_resumes_exactly(tmp_path):
    params = {**QUICK, "steps": 16, "amp": "O2", "loss_scale": 2**26, "loss_scale_window": 3}
    run = Run(tmp_path / "whole").train(**params)
    overflows = [step for step in run.steps("overflow") if run.metrics["overflow", step]]
    assert overflows[:6] == [1, 2, 3, 4, 5, 6]  # more than would end a run with a fixed scale
    assert len(overflows) < 14
    assert run.metrics["loss_scale", 7] == 2**20
    assert contents(run.path(6))["model.ckpt"] == contents(run.path(1))["model.ckpt"]
    resumed = Run(tmp_path / "resumed", resume=run.path(11)).train(**params)
    assert contents(resumed.path(16)) == contents(run.path(16))


def test_a_fixed_scale_that_keeps_overflowing_fails_the_run(tmp_path):
    with pytest.raises(FloatingPointError, match="loss_scale"):
        Run(tmp_path).train(**QUICK, amp="O2", loss_scale=2**30)


def test_a_dynamic_scale_doubles_when_calm_and_stops_at_one():
    scale = LossScale(2, window=2)
    scale.fitted()
    assert (scale.overflowed(), scale.overflowed(), scale.value) == (True, False, 1)
    values = [scale.fitted() or scale.value for _ in range(4)]
    assert values == [1, 2, 2, 4]


def test_fusion_chooses_the_messages(monkeypatch):
    import mindspore as ms

    from ranklaunch_worker.train import collectives

    sizes = []
    monkeypatch.setattr(collectives.ops, "AllReduce", lambda: lambda flat: sizes.append(flat.size) or flat)
    gradients = [ms.Tensor(np.full(size, 2, np.float32)) for size in (1, 2, 4, 8)]
    averaged = collectives.Group(0, 2).average_gradients(gradients, (1, 3, 160))
    assert sizes == [1, 6, 8]
    assert [tensor.asnumpy().tolist() for tensor in averaged] == [[1] * size for size in (1, 2, 4, 8)]


def test_sinking_feeds_the_same_batches(tmp_path, monkeypatch):
    """The real data set, with a stand-in for the card's queue, which CPU does not have."""
    import mindspore as ms

    from ranklaunch_worker.train import runtime

    def data_sink(function, dataset, sink_size):
        batches = dataset.create_tuple_iterator(num_epochs=1)
        return lambda: function(*next(batches))

    plain = Run(tmp_path / "plain").train(**QUICK, accumulate=2)
    with pytest.raises(UsageError, match="Ascend card or a GPU"):
        Run(tmp_path).train(**QUICK, data_sink=True)
    monkeypatch.setattr(runtime, "on_cpu", lambda: False)
    monkeypatch.setattr(ms, "data_sink", data_sink)
    sunk = Run(tmp_path / "sunk", resume=plain.path(1)).train(**QUICK, accumulate=2, data_sink=True)
    assert contents(sunk.path(4)) == contents(plain.path(4))


def test_the_profile_and_the_fused_graphs_go_to_the_output_folder(tmp_path):
    """In a process of its own, since these settings stay."""
    params = '{"steps": 4, "profile": [2, 3], "save_graphs": true, "graph_kernel": true, "width": 8}'
    command = [sys.executable, "-m", "ranklaunch_worker.train", "digits", params]
    subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"LAUNCH_OUTPUT_DIR": "out"}, check=True, timeout=300
    )
    [operators] = (tmp_path / "out" / "profile").rglob("cpu_op_type_info_*.csv")
    [updates] = [line for line in operators.read_text().splitlines() if line.startswith("ApplyMomentum")]
    assert updates.split(",")[1] == "12"  # six tensors, two steps
    assert list((tmp_path / "out" / "graphs").rglob("graph_kernel/*.ir"))


def test_costs_are_reported_for_each_step(tmp_path):
    metrics = Run(tmp_path).train(**QUICK, accumulate=2).metrics
    reader, compute, batch = (metrics[f"{name}_cost", 3] for name in ("reader", "compute", "batch"))
    assert 0 < reader < reader + compute < batch
    assert metrics["ips", 3] == pytest.approx(64 / batch)


def test_a_progress_line_has_the_means_since_the_last():
    progress = Progress(total_steps=100, steps_per_epoch=4, global_batch=16, every=2)
    lines = [
        line
        for step, (loss, cost) in enumerate([(4, 9), (2, 3), (1, 1), (2, 3)], 1)
        for line in progress.lines(step, {"loss": loss, "batch_cost": cost, "ips": 8 / cost})
    ]
    assert lines[1:] == [
        "epoch 1/25  step 4/100  loss 1.5  batch_cost 2  ips 4  eta 0:03:12",
        "epoch 1/25 took 16.0 s: mean loss 2.25, 4 images/s on all ranks",
    ]


def test_intervals_can_be_given_in_epochs(tmp_path):
    params = {"epochs": 2, "batch_size": 700, "checkpoint_every": "1 epoch", "validate_every": "0.5 epochs"}
    run = Run(tmp_path).train(**params, mode="pynative")
    assert (run.steps("checkpoint"), run.steps("val/top1")) == ([2, 4], [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("logits", "top1", "top5"),
    [([9, 1, 2, 3, 4, 5], 1, 1), ([2, 1, 3, 4, 5, 6], 0, 1), ([0] * 6, 0, 0), ([math.nan] * 6, 0, 0)],
)
def test_top_1_and_top_5(logits, top1, top5):
    from ranklaunch_worker.recipes.classification import Classifier

    assert Classifier.score(None, np.array(logits), [0]) == {"top1": top1, "top5": top5}
