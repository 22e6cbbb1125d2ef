"""How the driver's work and memory grow. Work is counted in lines of Python run, never timed."""

import asyncio
import contextlib
import gc
import resource
import sys
import tracemalloc

import pytest

from ranklaunch.control import losses, pace, retention
from ranklaunch.control.retention import Scores
from ranklaunch.control.stragglers import StragglerWatch
from ranklaunch.spec.model import Best
from ranklaunch.store import summary, tensorboard
from ranklaunch.views.logs import LogReader, Selection
from simulation.clock import run_in_no_time
from simulation.made_up import CARDS, Job

BEST = {"best": {"metric": "loss", "mode": "min"}}


def lines_run(work):
    """By function."""
    counts = {}

    def count(frame, event, _):
        counts[frame.f_code] = counts.get(frame.f_code, 0) + 1
        return count

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: count if "/ranklaunch/" in frame.f_code.co_filename else None)
    try:
        work()
    finally:
        sys.settrace(before)
    return counts


@contextlib.contextmanager
def memory_in_use():
    def now():
        gc.collect()
        sys._clear_type_cache()  # it keeps the names that `open` looks up
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/ranklaunch/*")])
        return sum(trace.size for trace in ours.traces)

    tracemalloc.start()
    try:
        yield now
    finally:
        tracemalloc.stop()


def hang_and_restart(folder, ranks):
    """The last rank hangs after one step. Returns the job and its last status."""

    async def program(rank):
        await rank.step(rank.attempt)
        if rank.number == ranks - 1:
            rank.stack = ["read (train.py:1)"]
        if rank.attempt == 1:
            await asyncio.Future()

    spec = {"resources": {"nodes": ranks // CARDS, "ranks_per_node": CARDS}, "retry": {"max": 1}}
    job = Job(folder, spec | {"timeouts": {"step": 2}, "checkpoints": BEST}, program)
    return job, run_in_no_time(job.drive())


def test_no_function_works_more_than_in_step_with_the_ranks(tmp_path):
    small, large = (lines_run(lambda n=n: hang_and_restart(tmp_path / str(n), n)) for n in (64, 256))
    assert len(large) > 200
    assert {code: lines for code, lines in large.items() if lines > 5 * small.get(code, 0) + 100} == {}


@pytest.mark.slow
def test_4096_ranks_hang_restart_and_succeed_with_256_descriptors(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        job, status = hang_and_restart(tmp_path, 4096)
        assert sum(b.data.count(b"\n") for b in LogReader(job.run, Selection()).new_blocks(True)) == 2 * 4096
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (status["state"], status["attempts"], status["replicas"]) == ("succeeded", 2, "identical")
    assert [event["cause"]["rank"] for event in job.run.events() if event["kind"] == "restart"] == [4095]
    assert job.run.table_file.read_text().count("rank_id") == 4096


def test_memory_does_not_grow_with_the_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "_REMEMBERED_STEPS", 4)
    monkeypatch.setattr(retention, "_VALUES_BY_RANK", 16)
    monkeypatch.setattr(losses, "_REMEMBERED_LOSSES", 16)
    monkeypatch.setattr(pace, "TREND_POINTS", 4)
    monkeypatch.setattr(pace, "_MARKS", 4)
    monkeypatch.setattr(summary, "_MOST_STRETCHES_EACH", 2)
    monkeypatch.setattr(summary, "_SAMPLED_VALUES", 1)
    monkeypatch.setattr(summary, "_MOST_OPEN_STEPS", 2)
    monkeypatch.setattr(tensorboard, "RANKS_SHOWN", 1)  # their checksums are slow to trace
    sizes = []

    async def program(rank):
        for step in range(1, 521):
            await rank.step(step)
            if rank.number == 0 and step in (270, 520):  # past the numbers that Python has ready made
                sizes.append(used())

    with memory_in_use() as used:
        job = Job(tmp_path, {"resources": {"ranks_per_node": 2}, "checkpoints": BEST}, program)
        assert run_in_no_time(job.drive())["state"] == "succeeded"
    assert sizes[1] - sizes[0] < 250 * 8  # less than a pointer for each step


def test_scores_of_many_ranks_are_summed_up_and_stay_exact(monkeypatch):
    monkeypatch.setattr(retention, "_VALUES_BY_RANK", 1000)
    with memory_in_use() as used:
        scores = Scores(Best(metric="loss"), {})
        for rank in range(200):  # each far behind the one before
            for step in range(100):
                scores.observe(rank, step, {"loss": float(rank + step)})
        assert used() < 100_000
    scores.committed(10)
    scores.committed(99)
    scores.update([10, 99])
    assert scores.by_step == {10: 109.5, 99: 198.5}


def test_waiting_for_a_rank_that_never_reports_takes_bounded_memory():
    with memory_in_use() as used:
        watch = StragglerWatch()
        watch.begin_attempt(64)
        for step in range(500):
            for rank in range(63):
                watch.observe(rank, step, step, {"compute_cost": 0.5 + rank, "reader_cost": 0.1})
        assert used() < 64 * 10_000
