"""Seeded fuzzing of the parsers for what trainers print, and for the names of what they save."""

import contextlib
import re

import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from fuzzing import SEEDED, damaged, soup
from ranklaunch.agent.checkpoints.steps import StepTimes, epoch_and_position
from ranklaunch.agent.output.metric_lines import MetricLines
from ranklaunch.agent.output.step_counter import StepCounter
from ranklaunch.agent.output.unread import UnreadLosses
from ranklaunch.agent.ranks.shell import MARK, FailedLine
from ranklaunch.control.failures import diagnose
from ranklaunch.control.saves import JoinedSave
from ranklaunch.layouts import kind_of
from ranklaunch.store.provenance import packages_in
from ranklaunch.wire.events import Ended
from ranklaunch.wire.saves import Save, SaveId

LINES = [
    "{'loss': '0.4', 'grad_norm': 1.5, 'epoch': 0.07}\n",
    '{"step": 7, "train": {"loss": 0.4}, "eval_f1": 0.8}\n',
    "\r 50%|#####     | 40/80 [00:01<00:01, 30.00it/s]\r" + " " * 40 + "\r",
    " iteration 40/ 2000 | elapsed time per iteration (ms): 12.5 | global batch size: 8 | lm loss: 7.5 |\n",
    "validation loss at iteration 40 | lm loss value: 7.5E+00 | lm loss PPL: 1.8E+03 |\n",
    "{ Epoch:[ 1/ 2], step:[ 40/ 600], loss: 7.5, per_step_time: 88ms, lr: 1e-4 }\n",
    "Epoch 0:  5%|#| 50/900 [00:01<00:09, loss=2.5, step=5e+1]\n",
    "Eval result: epoch 3, metrics: {'top_1_accuracy': 0.7}\n",
]
SLIPS = [*"{}[]|:,'\"/.e«»=", "9" * 15, "loss", "step"]


@SEEDED
@given(st.lists(st.sampled_from(LINES).flatmap(lambda line: damaged(line, SLIPS) | st.just(line))))
def test_any_output_of_a_known_trainer(pieces):
    lines, points = MetricLines([], True, StepCounter()), []
    for piece in pieces:
        points += [*lines.read(piece), *lines.settle()]
    for step, values in (*points, *lines.settle(last=True)):
        assert step >= 0 and all(isinstance(value, float) for value in values.values())


@SEEDED
@given(st.text(" :=->[]()'\"*\\#", min_size=1, max_size=6))
def test_the_pattern_that_is_suggested_reads_its_line(between):
    unread = UnreadLosses()
    *_, notice = (unread.notice(f"loss{between}{value}") for value in (0.25, 0.5, 0.75))
    [pattern] = yaml.safe_load(re.search(r"\{patterns: .*\]\}", notice)[0])["patterns"]
    assert abs(float(re.search(pattern, f"loss{between}0.75")["loss"])) == 0.75


@SEEDED
@given(soup([*"-_.1", "step", "epoch", "rank", "resnet50", "_breakpoint"]) | damaged("net-3_20", [*"-_"]))
def test_any_name_of_a_saved_file(stem):
    times = StepTimes()
    assert (times.of_file(stem, 1.0, None) or 0) >= 0
    times.note(10, 0.5)
    assert 10 <= times.of_file(stem, 1.0, None) <= 20
    assert min(epoch_and_position(stem) or [0]) >= 0
    assert kind_of(f"{stem}-5.ckpt") == kind_of(f"{stem}-60.ckpt") or stem.endswith("rank")


@SEEDED
@given(
    st.sampled_from([("iter_0000040", ""), ("global_step40", ""), ("out", "1_40")]),
    damaged('{"last_ckpt_file": "a_rank_0-1_20.ckpt"}', [*'{}":,']),
)
def test_a_damaged_pointer_to_an_earlier_save(name, text):
    sizes = {"rank_0/a_rank_0-1_40.ckpt": 1}
    save = Save(sizes, set(sizes), {"rank_0/meta.json": text}, 1.0, False, None, True, True, None)
    joined = JoinedSave(SaveId(*name), [save])
    assert not joined.is_marked(1, None) or any(int(n[:15]) >= 40 for n in re.findall(r"\d+", text))


@SEEDED
@given(damaged(f"{MARK}1\t20\tpython train.py\t\n", ["\t", MARK]))
def test_a_shells_report_is_read_or_is_a_value_error(report):
    with contextlib.suppress(ValueError):
        line = FailedLine.parse(report)
        assert line.command in report and isinstance(line.code, int)


@SEEDED
@given(soup([":\n", "- C++ Call Stack:\n", "----\n", "EI0004", "out of memory"]), st.integers(-64, 255))
def test_any_error_gets_a_headline_of_one_line(message, code):
    error = {"message": message, "traceback": "Traceback"}
    failure = diagnose(0, Ended(1, 0, code or 1, 0.0, error, [message]), through_shell=True)
    assert len(failure.message.splitlines()) <= 1 and len(failure.message) < 600 and failure.exit_code > 0


@SEEDED
@example('{"a": }\n{"numpy": "1.26"}\n{"b": }')
@given(damaged('a warning\n{"numpy": "1.26"}\n', [*'{}[]":,', "null"]))
def test_any_list_of_packages(output):
    assert all(isinstance(version, str) for version in (packages_in(output) or {}).values())
