"""The limits on metrics in docs/reference/limits.md."""

from ranklaunch.agent.output import patterns
from ranklaunch.agent.output.metric_lines import LONGEST_LINE, LONGEST_NAME, MAX_NAMES, MetricLines
from ranklaunch.agent.output.step_counter import StepCounter

ACCURACY = r"acc=(?P<acc>\S+)"


def reader(*own):
    return MetricLines(own, True, StepCounter())


def values(lines, text):
    return [found for _, found in lines.read(text)]


def test_a_pattern_that_would_never_end_is_cut_short_and_then_dropped(monkeypatch):
    monkeypatch.setattr(patterns, "CPU_SECONDS", 0.05)
    lines = reader(r"^(\w+ ?)+=(?P<top>\d)", ACCURACY)
    text = f"top=5\n{'a' * 100}\nacc=2\nstep: 1 loss: 3\n"
    notices = []
    for _ in range(patterns.MAX_OVERRUNS):
        assert values(lines, text) == [{"top": 5}, {"acc": 2}, {"loss": 3}]
        notices += lines.take_notices()
    assert values(lines, text) == [{"acc": 2}, {"loss": 3}]
    [missed, off] = notices + lines.take_notices()
    assert r"'^(\w+ ?)+=" in missed and "missed some lines" in missed and "is off" in off


def test_a_megabyte_of_ordinary_output_is_within_the_limit():
    lines = reader(ACCURACY, r"top1=(?P<top1>\S+)")
    assert len(values(lines, ("some words " * 9 + "acc=1\n") * 10_000)) == 10_000
    assert lines.take_notices() == []


def test_a_long_line_gets_a_notice_only_if_its_end_may_hold_metrics():
    lines = reader()
    assert values(lines, "step: 1".ljust(LONGEST_LINE - 7) + "loss: 2\n") == [{"loss": 2}]
    assert values(lines, "step: 2 loss: 3 " + "x" * LONGEST_LINE) == [{"loss": 3}]
    assert lines.take_notices() == []
    assert values(lines, "step: 3".ljust(LONGEST_LINE) + "loss: 4\n") == [{}]
    assert "first 10,000 characters" in lines.take_notices()[0]


def test_printed_and_reported_names_share_one_limit():
    lines = reader()
    reported = {f"layer{index}": 1.0 for index in range(MAX_NAMES - 1)}
    assert lines.admit(reported) == reported
    assert values(lines, "step: 1 loss: 1 a_loss: 2\nstep: 2 b_loss: 3 loss: 4") == [{"loss": 1}, {"loss": 4}]
    assert lines.admit({"new": 1, "layer0": 2}) == {"layer0": 2}
    [notice] = lines.take_notices()
    assert "5,000 metric names" in notice and lines.take_notices() == []


def test_the_length_of_a_name():
    lines = reader()
    assert lines.admit({"a" * LONGEST_NAME: 1, "b" * (LONGEST_NAME + 1): 2}) == {"a" * LONGEST_NAME: 1}
    assert "over 250 characters" in lines.take_notices()[0]
