"""The trainers' formats, and lines that would give a wrong step."""

import re
import time

import pytest
import yaml

from ranklaunch.agent.output.metric_lines import MetricLines
from ranklaunch.agent.output.step_counter import StepCounter
from ranklaunch.agent.output.stream import OutputStream


def reader(*epochs, is_restart=False):
    return MetricLines([], True, StepCounter(*epochs), is_restart)


def read(lines, *texts):
    return [point for text in texts for point in (*lines.read(text), *lines.settle())]


@pytest.mark.parametrize(
    ("text", "step", "total", "values"),
    [
        (
            " [2030-05-06 01:02:03] iteration   7/  90 | consumed samples:  56 | elapsed time per iteration "
            "(ms): 500.0 | throughput per GPU (TFLOP/s/GPU): 91.5 | learning rate: 1.0E-04 | global batch "
            "size:  8 | lm loss: 6.5E+00 | mtp_1 loss: 2.0 | loss scale: 2.0 | grad norm: 1.5 |",
            7,
            90,
            {"loss": 6.5, "mtp_1_loss": 2, "lr": 1e-4, "loss_scale": 2, "grad_norm": 1.5}
            | {"step_time_ms": 500, "samples_per_second": 16, "tflops": 91.5},
        ),
        (
            " validation loss at iteration 80 | lm loss value: 2.0E+00 | lm loss PPL: 7.4E+00 | ",
            80,
            0,
            {"val/loss": 2, "val/ppl": 7.4},
        ),
        (
            "INFO - { Epoch:[  2/  3], step:[    4/   50], loss:[1.500/1.900], per_step_time: 90ms, "
            "lr: 1e-05, overflow cond: False, global_norm: [0.5]\nINFO -  36.0% |██  | 8.25000 samples/s/p }",
            54,
            150,
            {"loss": 1.5, "step_time_ms": 90, "lr": 1e-5, "grad_norm": 0.5, "ips": 8.25},
        ),
        (
            "epoch 1, step 6, lr 0.5, loss 0.25, step time 2s",
            6,
            0,
            {"lr": 0.5, "loss": 0.25, "step_time_ms": 2e3},
        ),
        ("step 6 | loss 0.25", 6, 0, {"loss": 0.25}),
        ('{"step": 6, "train/loss": 1, "val": {"f1": 0.5}, "run": "a"}', 6, 0, {"loss": 1, "val/f1": 0.5}),
        ("{'epoch': 4, 'loss': tensor(0.5), 'learning_rate': 0.1}", 4, 0, {"loss": 0.5, "lr": 0.1}),
        ("step: 8, outputs are (Tensor(shape=[], dtype=Float32, value= 0.5), 64)", 8, 0, {"loss": 0.5}),
        ("step 8\nresult: {'top_1_accuracy': 0.5} ckpt=a-1_8.ckpt", 8, 0, {"val/top_1_accuracy": 0.5}),
        ("step 8\nEval result: epoch 1, metrics: {'MAE': np.float64(0.5)}", 8, 0, {"val/MAE": 0.5}),
        ("step 8\nepoch: 1, acc: 0.5, eval_cost:3.1", 8, 0, {"val/acc": 0.5}),
        ("step 8\nINFO - Validation Top_1_Accuracy: 7.5%, time: 3.1s", 8, 0, {"val/Top_1_Accuracy": 7.5}),
        ("Epoch: [0] [ 5/30] loss: 2.0\nEpoch: [1] [ 0/30] loss: 1.0", 30, 0, {"loss": 1}),
        ("Epoch(train) [2][10/30] loss: 1.0", 40, 0, {"loss": 1}),
        ("[1/4][10/30] Loss_D: 1.0", 10, 120, {"Loss_D": 1}),
        ("Epoch[0] Batch [5-10] Loss=1.0\nEpoch[0] Validation-Loss=3.0", 10, 0, {"loss": 1, "val/loss": 3}),
        ("Epoch 0: 9%|# | 4321/50000 [01:00<09:00, loss=0.5, global_step=4.32e+3]", 4321, 0, {"loss": 0.5}),
        ("Epoch 0: 9%|# | 8000/50000 [01:00<09:00, loss=0.5, global_step=4e+3]", 4000, 0, {"loss": 0.5}),
        (
            "step:3 - a/loss:1 - a/lr:2 - b/loss:3 - b/lr:4",
            3,
            0,
            {"a/loss": 1, "a/lr": 2, "b/loss": 3, "b/lr": 4},
        ),
    ],
)
def test_a_format(text, step, total, values):
    lines = reader()
    found = read(lines, text)
    assert {name: value for at, some in found if at == step for name, value in some.items()} == values
    assert (found[-1][0], lines.total) == (step, total)


@pytest.mark.parametrize(
    "line",
    [
        "Restored from step 20, loss: 0.5",
        "best epoch: 1, loss: 0.5",
        "Best loss: 0.5 at step 20",
        "update best result: {'top_1_accuracy': 0.5}",
        "saved at step 20 with loss 0.5",
        '{"step": 20, "loss": "focal", "aux_loss": 0.4}',
        "Evaluating:  50%|#  | 5/10 [00:01<00:01, 5.0it/s, loss=0.5]",
    ],
)
def test_a_line_that_is_no_progress(line):
    assert [step for step, _ in read(reader(), "step 50 loss: 1", line, "step 51 loss: 1")] == [50, 51]


def test_a_restart_takes_no_step_from_what_precedes_its_training():
    texts = ["so far: epoch 2, loss: 0.5", "result: {'acc': 0.5}", "epoch: 4 step: 1, loss is 1"]
    assert read(reader(1, 30, is_restart=True), *texts) == [(91, {"loss": 1})]


@pytest.mark.parametrize(("length", "every"), [(23, 5), (47, 20), (30, 10), (11, 4)])
def test_a_sparse_loss_monitor_implies_the_length_of_an_epoch(length, every):
    steps = list(range(every, 6 * length, every))
    texts = (f"epoch: {(n - 1) // length + 1} step: {(n - 1) % length + 1}, loss is 1" for n in steps)
    assert [step for step, _ in read(reader(), *texts)] == steps


def bar(done, total=50):
    return f"\r{100 * done // total:3}%|##   | {done}/{total} [00:01<00:02,  9.50it/s]"


BLANK = f"\r{' ' * 45}\r"
DICT = "{'loss': '0.5', 'epoch': '0.2'}\n"


def rounds(lines, *outputs):
    """Each is what one look at stdout and stderr gave."""
    stderr, found = OutputStream({}), []
    for out, err in outputs:
        found += [*lines.read(out), *lines.read(stderr.whole_lines(err.encode(), False)), *lines.settle()]
    return found


@pytest.mark.parametrize(
    "outputs",
    [
        [(DICT, BLANK + bar(10))],
        [(DICT, BLANK), ("", bar(10))],
        [("", BLANK + bar(10)), (DICT, "")],
        [(BLANK + DICT + bar(10) + "\n", "")],
        [("a remark\n", BLANK + bar(9)), (DICT, BLANK + bar(10))],
    ],
)
def test_a_dict_gets_the_step_of_the_bar_that_is_drawn_after_it(outputs):
    lines = reader(is_restart=True)
    found = rounds(lines, ("", bar(0) + bar(8)), *outputs, ("", bar(12)))
    assert (found, lines.total) == ([(10, {"loss": 0.5}), (12, {})], 50)


def test_other_bars_move_nothing():
    lines = reader()
    found = rounds(
        lines,
        ("", bar(70, 70) + "\nMap: 50%|# | 45/90 [00:01<00:01, 9.0it/s]\n" + bar(0)),
        (DICT, BLANK + bar(10)),
        ("", f"\n{bar(40)}\x1b[A\n{bar(60, 70)}"),
        ("{'eval_loss': 0.75, 'epoch': 0.2}\n", f"\x1b[A{BLANK}\n{BLANK}\x1b[A{bar(10)}\n"),
        ("{'train_runtime': 9.5, 'train_loss': 0.6, 'epoch': 1.0}\n", BLANK + bar(50) + "\n" + bar(60, 70)),
    )
    summary = {"train_runtime": 9.5, "train_loss": 0.6}
    assert (found, lines.total) == ([(10, {"loss": 0.5}), (10, {"val/loss": 0.75}), (50, summary)], 50)


@pytest.mark.parametrize("form", ["the loss -> {}", "{{'loss': '{}', 'epoch': '0.5'}}"])
def test_unread_losses_get_one_notice_whose_pattern_reads_them(form):
    lines = reader()
    assert read(lines, *(form.format(n + 0.5) for n in range(9))) == []
    [notice] = lines.take_notices()
    patterns = yaml.safe_load(re.search(r"\{patterns: .*\]\}", notice)[0])["patterns"]
    own = MetricLines(patterns, True, StepCounter())
    assert read(own, form.format(0.25), form.format(0.5)) == [(1, {"loss": 0.25}), (2, {"loss": 0.5})]


@pytest.mark.parametrize(
    "filler",
    [
        "{'a': ",
        "'",
        "epoch [1",
        "best ",
        "a/loss:1 ",
        "«",
        "«a=",
        "9",
        "saved ",
        "epoch 1%|",
        "loss ",
        "a.",
        "| 1",
    ],
)
@pytest.mark.parametrize(
    "start", ["{'step", "Eval result: epoch 1, metrics: {", "epoch loss samples/s/p %| ["]
)
def test_no_format_is_slow_on_a_long_line(start, filler):
    began = time.process_time()
    read(reader(), start + filler * (10_000 // len(filler)))
    assert time.process_time() - began < 0.2
