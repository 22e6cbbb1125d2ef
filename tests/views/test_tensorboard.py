"""The event files, as TensorBoard reads them."""

import errno
import math
import os

import pytest
from PIL import Image
from shown_run import ShownRun, board

from ranklaunch.store import parts
from ranklaunch.store.tensorboard import PATIENCE_SECONDS, RANKS_SHOWN
from ranklaunch.store.writer import RunWriter
from ranklaunch.views.metrics import curves


@pytest.fixture
def run(tmp_path):
    return ShownRun(tmp_path / "run")


def test_the_mean_appears_as_soon_as_every_rank_has_reported(run):
    run.attempt(1)
    run.report(1, 0, {1: 1, 2: 2, 3: 3, 4: 4})
    run.report(1, 1, {1: 3, 3: 5})
    assert board(run.run.tensorboard / "mean") == {"loss": [(1, 2), (2, 2), (3, 4)]}
    assert board(run.run.tensorboard / "rank-1") == {"loss": [(1, 3), (3, 5)]}


def test_a_metric_of_one_rank_waits_only_so_long_and_a_latecomer_erases_nothing(run):
    run.attempt(1)
    run.report(1, 0, {1: 8, 2: 9})
    run.report(1, 0, {3: 10}, when=101.0 + PATIENCE_SECONDS)
    assert board(run.run.tensorboard / "mean") == {"loss": [(1, 8), (2, 9)]}
    run.report(1, 1, {1: 0}, when=102.0 + PATIENCE_SECONDS)
    run.writer.add_event("finished", state="succeeded", exit_code=0)
    assert board(run.run.tensorboard / "mean") == {"loss": [(1, 8), (2, 9), (3, 10)]}


def test_a_resumed_run_replaces_what_it_goes_back_on_even_after_a_torn_record(run):
    run.attempt(9)
    for rank in (0, 1):
        run.report(9, rank, {1: 8, 2: 6, 3: 50, 4: 50, 5: 50})
    for file in run.run.tensorboard.glob("*/*"):
        os.truncate(file, file.stat().st_size - 3)
    run.writer.close()
    run.writer = RunWriter(run.run)
    run.attempt(10, from_step=2)
    for rank in (0, 1):
        run.report(10, rank, {3: 2 + rank, 4: 1})
    assert board(run.run.tensorboard / "mean")["loss"] == list(curves(run.run.metrics())["loss"].items())
    assert board(run.run.tensorboard / "rank-0")["loss"] == [(1, 8), (2, 6), (3, 2), (4, 1)]


def test_validating_the_restored_step_keeps_that_steps_loss(run):
    run.attempt(1, ranks=1)
    run.report(1, 0, {2: 6, 3: 50})
    run.attempt(2, ranks=1, from_step=2)
    run.report(2, 0, {2: 0.5}, "val/top1")
    assert board(run.run.tensorboard / "rank-0") == {"loss": [(2, 6)], "val/top1": [(2, 0.5)]}


def test_odd_values_and_names(run):
    run.attempt(1, ranks=1)
    run.report(1, 0, {0: math.nan, 1: -math.inf, 2: 1e300, 2**40: -0.5}, "损失\ud800" + "x" * 200)
    [(tag, values)] = board(run.run.tensorboard / "rank-0").items()
    assert tag == "损失\\ud800" + "x" * 200
    assert str(values) == f"[(0, nan), (1, -inf), (2, inf), ({2**40}, -0.5)]"


def test_a_large_gang_makes_few_files_and_leaves_none_open(run):
    open_before = os.listdir("/proc/self/fd")
    run.attempt(1, ranks=1001)
    for rank in range(1001):
        run.report(1, rank, {1: rank})
    assert len(os.listdir("/proc/self/fd")) <= len(open_before)
    assert len(parts.sizes(run.path, {"tensorboard"} & {*parts.EVERYTHING})) == RANKS_SHOWN + 1
    assert board(run.run.tensorboard / "mean") == {"loss": [(1, 500)]}


def test_images_of_any_rank(run):
    run.attempt(1)
    files = [run.image(5, "sample", Image.new("L", (3, 2), rank), rank) for rank in (0, 20)]
    assert board(run.run.tensorboard / "images") == {
        "sample": [(5, files[0].read_bytes())],
        "sample/rank-20": [(5, files[1].read_bytes())],
    }


def test_a_file_that_cannot_be_written_is_one_warning_and_loses_no_point(run):
    run.attempt(1, ranks=1)
    run.report(1, 0, {1: 1})
    [file] = run.run.tensorboard.glob("*/*")
    file.unlink()
    file.symlink_to("/dev/full")
    for step in (2, 3):
        run.report(1, 0, {step: 1})
    [warning] = [event["text"] for event in run.run.events() if event["kind"] == "warning"]
    assert os.strerror(errno.ENOSPC) in warning and len(list(run.run.metrics())) == 3


def test_images_go_into_a_new_file_before_one_gets_large(run):
    run.attempt(1)
    for step in range(5):
        run.image(step, "noise", Image.frombytes("L", (1500, 1000), os.urandom(1_500_000)))
    assert len(list((run.run.tensorboard / "images").iterdir())) == 2
    assert [step for step, _ in board(run.run.tensorboard / "images")["noise"]] == list(range(5))
