"""Metrics and steps from what scripts print."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranklaunch.agent.output.metric_lines import LONGEST_LINE, MetricLines
from ranklaunch.agent.output.step_counter import StepCounter


def points(*lines, patterns=(), counter=None):
    reader = MetricLines(patterns, True, counter or StepCounter())
    return [point for line in lines for point in reader.read(line + "\n")]


def steps(positions, counter=None):
    lines = (f"epoch: {epoch} step: {step}, loss is 1" for epoch, step in positions)
    return [step for step, _ in points(*lines, counter=counter)]


@pytest.mark.parametrize(
    ("line", "step", "values"),
    [
        ("epoch: 1 step: 2, loss is 1.04", 2, {"loss": 1.04}),
        (
            "Train epoch time: 1260.245 ms, per step time: 630.122 ms",
            1,
            {"epoch_time_ms": 1260.245, "step_time_ms": 630.122},
        ),
        ("epoch: 0, step: 10, loss is 2.29", 10, {"loss": 2.29}),
        (
            "epoch: [1/1] step: [10/21], lr: 0.010000, loss: 2.301, per step time: 88.1 ms",
            10,
            {"lr": 0.01, "loss": 2.301, "step_time_ms": 88.1},
        ),
        ("Epoch: [1/2], batch: [2/2], loss: 2.30, lr: 0.001", 2, {"loss": 2.3, "lr": 0.001}),
        (
            "epoch:1, iter:0, avg_loss:loss:12.5, loss:12.5, overflow:False, loss_scale:1024.0",
            0,
            {"avg_loss": 12.5, "loss": 12.5, "loss_scale": 1024},
        ),
        (
            "Epoch: 1/200, iter: 100/400 lr: 2.000e-04 G_L1_loss: 31.2 batch_cost: 0.05 sec "
            "reader_cost: 0.001 sec ips: 19.9 images/s eta: 1:06:40",
            100,
            {"lr": 2e-4, "G_L1_loss": 31.2, "batch_cost": 0.05, "reader_cost": 0.001, "ips": 19.9},
        ),
        ("train one step cost time: 31.4 ms", 1, {"step_time_ms": 31.4}),
        ("epoch: [3/90] loss: 2.3", 3, {"loss": 2.3}),
        ("\x1b[32mstep 3\x1b[0m loss=-inf", 3, {"loss": -math.inf}),
        ("step: 3, loss is inf", 3, {"loss": math.inf}),
        ("step: 3, loss is [.5e-3]", 3, {"loss": 0.0005}),
        ("epoch 2 train_loss: 1 val_loss: 2", 2, {"loss": 1, "val/loss": 2}),
        ("epoch 2 validation: loss: 2", 2, {"val/loss": 2}),
        ("/home/test/a.py step: 3 loss: 1", 3, {"loss": 1}),
        ("batch: 32 step: 3 loss: 1", 3, {"loss": 1}),
        ("epoch: 2 step: 3/10 global_step: 77 loss: 1", 77, {"loss": 1}),
        ("epoch: 7 loss: 1 sec/step: 12.5", 7, {"loss": 1}),
    ],
)
def test_common_lines(line, step, values):
    assert points(line) == [(step, values)]


def test_nan():
    [(step, values)] = points("epoch: 1 step: 2, loss is nan")
    assert step == 2 and math.isnan(values["loss"])


def test_separate_lines():
    block = "ms per step : 31.4\nepoch:  {} / 200\nstep:  100 / 400\nDloss:  0.6\nGloss:  31.2"
    expected = [(step, values) for step in (100, 500) for values in ({}, {"Dloss": 0.6}, {"Gloss": 31.2})]
    assert points(block.format(1), block.format(2)) == expected
    assert points("step: 50", "g_loss: 1") == [(50, {"g_loss": 1})]


@pytest.mark.parametrize(
    ("form", "first", "expected"), [("step {}", 7, [7, 8]), ("step: {}", 1, [1, 2]), ("step: {}", 7, [8])]
)
def test_steps_without_a_loss_are_progress(form, first, expected):
    assert points(form.format(first), form.format(first + 1)) == [(step, {}) for step in expected]


def test_validation_does_not_move_the_step():
    found = points("step: 9 loss: 1", "eval step: 2 loss: 3", "step: 10 loss: 1")
    assert found == [(9, {"loss": 1}), (9, {"val/loss": 3}), (10, {"loss": 1})]


@pytest.mark.parametrize(
    "dump",
    [
        "Namespace(epoch=90, aux_loss=0.4, lr=0.1)",
        "{'epoch': 90, 'loss': 1, 'lr': 0.1}",
        "epoch=90, batch=32, loss_scale=1024, loss_weight=2, lr=0.1",
        "aux_loss: 0.4\nbatch: 32\nepoch: 90\nloss_scale: 1024\nloss_weight: 1.0\nstep: 30\nlr: 0.1",
        "epoch_size: 90\nloss: info_nce\nsteps per epoch: 100",
        "[WARNING] ME(1:2,MainProcess): step: 1 loss: 2",
    ],
)
def test_option_dumps_change_nothing(dump):
    assert points(*dump.split("\n"), "step: 1/10 loss: 2") == [(1, {"loss": 2})]


@settings(derandomize=True, database=None, deadline=None, max_examples=80)
@given(
    st.integers(0, 1), st.integers(0, 1), st.integers(1, 5), st.booleans(), st.booleans(), st.integers(2, 3)
)
def test_steps_count_on_across_epochs_and_attempts(first_epoch, first_step, length, counts_on, total, done):
    expected = list(range(first_step, first_step + 4 * length))
    of = f"/{length * (4 if counts_on else 1)}" if total else ""
    positions = [
        (first_epoch + index // length, f"{first_step + (index if counts_on else index % length)}{of}")
        for index in range(4 * length)
    ]
    assert steps(positions) == expected
    earlier = StepCounter()
    steps(positions[: done * length], earlier)
    resumed = StepCounter(earlier.first_epoch, earlier.epoch_length)
    assert steps(positions[done * length :], resumed) == expected[done * length :]


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ([(1, 1875), (2, 1875), (3, 1875)], [1875, 3750, 5625]),
        ([(1, "100/250"), (1, "200/250"), (2, "100/250")], [100, 200, 350]),
        ([(1, 100), (1, 200), (2, 100), (2, 200)], [100, 200, 300, 400]),
        ([(1, 100), (1, 200), (2, 300), (3, 600)], [100, 200, 300, 600]),
        ([(3, 5), (3, 10), (4, 5), (5, 5)], [5, 10, 35, 45]),
    ],
    ids=["data sinking", "sparse with a length", "sparse", "sparse and global", "resumed by itself"],
)
def test_sparse_logs(positions, expected):
    assert steps(positions) == expected


def test_steps_that_restart_without_an_epoch():
    assert [step for step, _ in points(*(f"step {n} loss: 1" for n in (0, 1, 0, 1)))] == [0, 1, 2, 3]


@pytest.mark.parametrize("line", ["step: {count} loss: 1", "epoch: {epoch} step: {position} loss: 1"])
def test_checkpoint_names_agree_with_the_log_and_leave_it_alone(line):
    counter = StepCounter()
    for epoch in range(3):
        lines = [line.format(count=2 * epoch + n, epoch=epoch, position=n) for n in (1, 2)]
        assert [step for step, _ in points(*lines, counter=counter)] == [2 * epoch + 1, 2 * epoch + 2]
        assert counter.step(epoch + 1, 2) == 2 * epoch + 2


def test_user_patterns():
    patterns = [r"acc=(?P<val__acc>\S+)", r"f1=(?P<f1>\S+)", r"#(?P<step>\d+)"]
    found = points("acc=91%,", "f1=0.5.", "acc=n/a", "acc=92", "#40 epoch 1 loss: 2", patterns=patterns)
    assert found == [(1, {"val/acc": 91}), (1, {"f1": 0.5}), (2, {"val/acc": 92}), (40, {"loss": 2})]


def test_a_recipe_has_only_patterns_at_the_step_that_it_reported():
    reader = MetricLines([r"a=(?P<a>\d)"], False, StepCounter())
    reader.follow(7)
    assert list(reader.read("step: 1 loss: 2\na=3\n")) == [(7, {"a": 3})]


@pytest.mark.parametrize("filler", [" ", "9", "loss", "loss_", "test ", "step ", "\x1b["])
@pytest.mark.parametrize("start", ["step", "epoch time: ", "loss"])
def test_long_lines_hide_nothing(start, filler):
    """A pattern that backtracks would take hours over these."""
    assert points(*[start + filler * 2000 + "x"] * 5, "step: 1 loss: 2") == [(1, {"loss": 2})]


def test_a_number_cut_by_the_length_limit_is_dropped():
    assert points("step: 1".ljust(LONGEST_LINE - 8) + "loss: 1234") == []
