"""The views of a run that is too long to read whole."""

import math
import random

import pytest
from shown_run import Page, ShownRun
from written_run import launch

from ranklaunch.store import copies, summary
from ranklaunch.store.summary import Summary
from ranklaunch.views.metrics import summary_table
from simulation.clock import run_in_no_time
from simulation.made_up import Job


@pytest.fixture(autouse=True)
def every_run_is_long(monkeypatch):
    monkeypatch.setattr(summary, "SHORT_RUN_BYTES", 0)


def report(run, attempt, steps, odd=None):
    rng = random.Random(attempt)
    for step in steps:
        values = [{"loss": (odd or {}).get(step, rng.random()), "lr": 1 / step} for _ in range(2)]
        run.writer.add_metrics(attempt, {rank: [(float(step), step, values[rank])] for rank in range(2)})


@pytest.fixture
def run(tmp_path):
    """Its second attempt goes back on a spike, and the stored summary is behind."""
    run = ShownRun(tmp_path / "run")
    run.attempt(1)
    report(run, 1, range(1, 4001), {77: -5.0, 900: math.nan, 3990: 99.0})
    run.attempt(2, from_step=3501)
    report(run, 2, range(3502, 4500), {4000: 7.0})
    Summary.of(run.run).write(run.run)
    report(run, 2, range(4500, 5001))
    run.end(attempts=2, step=5000)
    return run


def test_the_table_is_that_of_all_points_but_reads_only_the_newest(run):
    exact = summary_table(run.run.metrics()) + "\n"
    run.run.metrics_file(1).write_text("")
    assert launch("metrics", run.path).out == exact


@pytest.mark.parametrize("damage", ["", "[]", '{"metrics": {"loss": 3}}', None])
def test_without_a_whole_summary_the_points_are_read(run, damage):
    run.run.summary_file.unlink() if damage is None else run.run.summary_file.write_text(damage)
    assert launch("metrics", run.path).out == summary_table(run.run.metrics()) + "\n"


def test_the_report_keeps_the_extremes_and_the_nan(run, tmp_path):
    assert launch("report", run.path, "-o", tmp_path / "page.html").code == 0
    curve = Page((tmp_path / "page.html").read_text()).data["charts"][0][0]
    means = {step: mean for step, mean in zip(curve["steps"], curve["mean"], strict=True) if mean is not None}
    assert (min(means), max(means), means[77], max(means.values())) == (1, 5000, -5, 7)
    assert curve["non_finite"] == [[900, "NaN"]]


def test_the_driver_keeps_the_summary_over_a_restart(tmp_path):
    async def program(rank):
        for step in range(rank.saved_step() + 1, 101):
            await rank.step(step)
            if step == 40 and rank.number == 0:
                rank.save(step)
            assert (rank.attempt, step) != (1, 60)

    job = Job(tmp_path, {"resources": {"nodes": 1, "ranks_per_node": 2}, "retry": {"max": 1}}, program)
    assert run_in_no_time(job.drive())["attempts"] == 2
    exact = summary_table(job.run.metrics()) + "\n"
    for attempt in (1, 2):
        job.run.metrics_file(attempt).write_text("\n")
    assert launch("metrics", job.run.path).out == exact


def test_steps_that_are_counted_again_replace_the_earlier_ones(tmp_path):
    run = ShownRun(tmp_path / "run")
    for phase, loss in enumerate((5.0, 1.0)):
        for step in range(3000):
            run.report(1, 0, {step: loss}, when=3000.0 * phase + step)
    assert launch("metrics", run.path).out == summary_table(run.run.metrics()) + "\n"


def test_a_copy_takes_a_new_summary_whole(run):
    before = copies.listing(run.path, ["metrics"])["metrics/summary.json"][1]
    Summary.of(run.run).write(run.run)
    assert copies.listing(run.path, ["metrics"])["metrics/summary.json"][1] != before
