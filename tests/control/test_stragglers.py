"""Stragglers, pace and the gang's phase, on generated timings."""

import math
import random

import pytest

from ranklaunch.control.pace import TREND_POINTS, Pace, Trend
from ranklaunch.control.phases import GangPhase
from ranklaunch.control.stragglers import StragglerWatch


def even(rank, step):
    return 0.1, 0.05


def one_rank(data=1.0, compute=1.0, during=range(10**6)):
    """Rank 1's costs are multiplied by these."""
    return lambda rank, step: (
        (0.1 * data, 0.05 * compute) if rank == 1 and step in during else even(rank, step)
    )


def train(costs, ranks=4, steps=range(1, 201), noise=0.0, seed=0, watch=None):
    """In lock step. Noise also brings tenfold spikes, to one step in five. Returns each warning's step."""
    pick, now, warnings = random.Random(seed), 0.0, []
    watch = watch or StragglerWatch()
    watch.begin_attempt(ranks)

    def noisy(seconds):
        return seconds * pick.lognormvariate(0, noise) * (10 if noise and pick.random() < 0.1 / ranks else 1)

    for step in steps:
        own = [[noisy(seconds) for seconds in costs(rank, step)] for rank in range(ranks)]
        whole = max(map(sum, own)) + 0.01
        now += whole * steps.step
        for rank in pick.sample(range(ranks), ranks):
            values = {"reader_cost": own[rank][0], "compute_cost": own[rank][1], "batch_cost": whole}
            warnings += [(found.rank, step) for found in watch.observe(rank, step, now, values)]
    return watch, warnings


def test_a_slow_reader_is_named_once_with_its_cost():
    watch, warnings = train(one_rank(data=1.3))
    assert warnings == [(1, 36)]
    assert watch.named[1].text == (
        "rank 1 is slow: 130 ms a step waiting for data, its peers 100 ms; that costs 16% of each step, "
        "5.7 s so far"
    )


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize(
    ("slow", "reason"), [(one_rank(data=1.3), "data"), (one_rank(compute=1.6), "compute")]
)
def test_through_noise_the_slow_rank_and_its_reason_are_found(ranks, slow, reason):
    for seed in range(10):
        watch, _ = train(slow, ranks, noise=0.05, seed=seed)
        assert [(found.rank, found.reason) for found in watch.named.values()] == [(1, reason)]


@pytest.mark.parametrize("noise", [0.05, 0.3, 1.0])
@pytest.mark.parametrize("ranks", [2, 8])
def test_noise_names_nobody(ranks, noise):
    for seed in range(5):
        assert train(even, ranks, range(1, 601), noise, seed)[1] == []


@pytest.mark.parametrize(
    "costs",
    [
        one_rank(compute=100, during=range(1, 21)),
        one_rank(data=50, during=range(0, 200, 5)),
        one_rank(data=3, during=range(100, 120)),
        one_rank(data=1.1),
        lambda rank, step: (0.004 if rank == 1 else 0.001, 0.5),
        lambda rank, step: (0.0001, 0.003 if rank == 1 else 0.002),
        lambda rank, step: (0.1, 0.05 + step / 100),
    ],
    ids=["first steps", "spikes", "a spell", "slight", "small share", "tiny steps", "all slow down"],
)
def test_what_is_not_steady_or_costs_little_is_not_named(costs):
    assert train(costs)[1] == []


def test_a_rank_that_recovers_stays_on_record_and_is_not_warned_of_again():
    watch, _ = train(one_rank(data=2, during=range(6, 56)))
    assert watch.named[1].text.startswith("rank 1 was slow")
    assert watch.named[1].lost_seconds == pytest.approx(5)
    assert train(one_rank(data=2), steps=range(1, 57), watch=watch)[1] == []
    assert (watch.named[1].ongoing, watch.named[1].lost_seconds) == (True, pytest.approx(10))


def test_a_rank_that_begins_to_report_late_is_still_judged():
    watch = StragglerWatch()
    watch.begin_attempt(2)
    for step in range(1, 1000):
        for rank in (0, 1) if step > 250 else (0,):
            watch.observe(rank, step, 0.2 * step, {"reader_cost": 0.1 * (1 + rank)})
    assert list(watch.named) == [1]


def test_a_whole_slow_node_is_named():
    watch, _ = train(lambda rank, step: (0.2 if rank >= 8 else 0.1, 0.05), ranks=16)
    assert sorted(watch.named) == list(range(8, 16))


def test_steps_between_reports_count_toward_the_cost():
    watch, _ = train(one_rank(data=1.5), steps=range(10, 370, 10))
    assert watch.named[1].lost_seconds == pytest.approx(300 * 0.05)


def test_a_data_wait_alone_is_enough_even_if_a_rank_is_heard_late():
    watch = StragglerWatch()
    watch.begin_attempt(2)
    for tick in range(1000):
        watch.observe(0, tick + 300, tick * 0.2, {"reader_cost": 0.01})
        watch.observe(1, tick, tick * 0.2, {"reader_cost": 0.11})
    assert (watch.named[1].reason, watch.named[1].share) == ("data", pytest.approx(0.5))


@pytest.mark.parametrize("values", [{}, {"reader_cost": math.nan}, {"reader_cost": -1}])
def test_a_rank_without_usable_timings_leaves_all_unjudged(values):
    watch = StragglerWatch()
    watch.begin_attempt(2)
    for step in range(500):
        watch.observe(0, step, step, values)
        watch.observe(1, step, step, {"reader_cost": 0.5})
    assert watch.named == {}


def test_the_eta_counts_pauses_but_not_the_first_step():
    pace = Pace()
    pace.observe(0, 1, 500.0, {"batch_cost": 400})
    assert pace.of_gang(100, 1) == {}
    for step in range(2, 22):
        pace.observe(0, step, 500.0 + (step - 1) + (20 if step > 10 else 0), {"batch_cost": 1, "ips": 32})
    assert pace.of_gang(101, 1) == {
        "steps_per_second": 0.5,
        "samples_per_second": 32,
        "eta_seconds": 160,
        "stepped_at": 540,
    }
    assert pace.of_rank(0) == (1, None, None)
    assert (pace.of_gang(None, 2)["eta_seconds"], pace.of_gang(None, 2)["samples_per_second"]) == (None, None)


def test_the_trend_stays_small_skips_what_is_not_finite_and_follows_a_restart():
    trend = Trend()
    for step in range(4096):
        trend.add(step, step)
        trend.add(step, math.nan)
    assert trend.points() == [(first, first + 31.5) for first in range(0, 4096, 4096 // TREND_POINTS)]
    resumed = Trend(trend.points())
    resumed.go_back_to(100)
    assert resumed.points() == [(0, 31.5), (64, 95.5)]


def test_the_gangs_phase_changes_once_however_many_ranks_say_so():
    gang, seen = GangPhase(), ["starting"]

    def everyone(tell, what):
        for rank in (2, 0, 1):
            tell(rank, what)
            if gang.name != seen[-1]:
                seen.append(gang.name)

    for phase in ("connecting", "preparing", "connecting"):
        everyone(gang.entered, phase)
    everyone(gang.stepped, 1)
    for _ in range(20):
        everyone(gang.entered, "validating")
        everyone(gang.stepped, 1)
    everyone(gang.entered, "saving")
    everyone(gang.stepped, 2)
    gang.end()
    everyone(gang.entered, "saving")
    assert seen == [
        "starting",
        "connecting",
        "preparing",
        "training",
        "validating",
        "saving",
        "training",
        "ending",
    ]
