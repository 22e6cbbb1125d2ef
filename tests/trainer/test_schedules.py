"""Each schedule against its published formula, written over whole arrays of steps."""

import numpy as np
import pytest

from ranklaunch_worker.train.params import TrainParams
from ranklaunch_worker.train.schedules import SCHEDULES, Course

S, E, W, B, INIT, END = 7, 130, 10, 0.4, 0.01, 0.002
T = S * E
i = np.arange(T)
e = i // S
WARM, FALL = {"warmup": W, "lr_init": INIT}, {"warmup": W, "lr_init": INIT, "lr_end": END}


def warm(lead, afterwards):
    return np.where(i < W, INIT + (B - INIT) * (i + lead) / W, afterwards)


def cos(top, x, period):
    return END + (top - END) * (1 + np.cos(np.pi * x / period)) / 2


def cosine_v2():
    first = cos(B, e, 140)[i < 2 * T / 3]
    rest = e[len(first) :] - e[len(first) - 1]
    return np.concatenate([first, cos(first[-1], rest, E // 3)])


u = (i + 1) / S
sampled = np.array([v for v in range(E + 60) if v not in range(60, 179, 2)])
CASES = [
    ("constant", WARM, warm(0, B)),
    ("linear", FALL, warm(0, B - (B - END) * (i - W) / (T - W))),
    ("poly", WARM, warm(0, B * (1 - (i - W) / (T - W)) ** 2)),
    ("poly", {"power": 0.5, "lr_end": END}, (B - END) * (1 - i / T) ** 0.5 + END),
    (
        "poly",
        {"power": 0.5, "lr_end": END, "decay_epochs": 9},
        (B - END) * (1 - np.minimum(i, 63) / 63) ** 0.5 + END,
    ),
    ("cosine", FALL, warm(1, cos(B, i - W, T - W))),
    (
        "linear_cosine",
        WARM,
        warm(1, B * ((T - i) / (T - W) * (1 + np.cos(0.94 * np.pi * i / (T - W))) / 2 + 1e-5)),
    ),
    ("steps", WARM, warm(0, np.repeat([B, B / 10, B / 100, B / 1000], [273, 273, 182, 182]))),
    ("step", {}, np.repeat([B, B / 10, B / 100, B / 1000, 5e-5], [182, 273, 182, 182, 91])),
    (
        "thor",
        {"power": 4.0839, "decay_epochs": 140},
        B * (1 - u / 140) ** 4.0839 * np.select([u >= 40, u >= 39], [0.25, 0.5], 1),
    ),
    (
        "multistep",
        {**WARM, "milestones": [90, 120], "gamma": 0.2},
        warm(1, np.select([e >= 120, e >= 90], [B / 25, B / 5], B)),
    ),
    ("epoch_cosine", {**FALL, "decay_epochs": 140}, warm(1, cos(B, e, 140))),
    ("epoch_cosine", {**FALL, "decay_epochs": 20}, warm(1, cos(B, e, E))),
    ("epoch_cosine_v2", {**FALL, "decay_epochs": 140}, warm(1, cosine_v2())),
    ("epoch_cosine_sample", FALL, warm(1, cos(B, sampled[e], E + 60))),
    (
        "hold_linear",
        {"hold_epochs": 50, "decay_epochs": 60},
        np.repeat([B] * 50 + [B * (60 - k) / 60 for k in range(60)] + [B / 60] * 20, S),
    ),
    ("hold_linear", {}, B * np.minimum(1, (E - e) / 65)),
    ("hold_linear_paddle", {"hold_epochs": 30}, B * (1 - np.maximum(0, e + 1 - 30) / 101)),
]


def rates(settings, total=T, per_epoch=S):
    assert TrainParams.check(settings) == []
    course = Course(TrainParams.parse(settings), total, per_epoch)
    return np.array([course.rate(step) for step in range(1, total + 1)])


@pytest.mark.parametrize(("schedule", "settings", "expected"), CASES, ids=[case[0] for case in CASES])
def test_a_schedule_follows_its_formula(schedule, settings, expected):
    # The last third of cosine_v2 runs an epoch past its period, where the formula would rise again.
    steps = slice(-S) if schedule == "epoch_cosine_v2" else slice(None)
    np.testing.assert_allclose(
        rates({"schedule": schedule, "lr": B, **settings})[steps], expected[steps], 1e-9
    )


def test_every_schedule_has_a_case():
    assert {case[0] for case in CASES} == set(SCHEDULES)


@pytest.mark.parametrize(
    ("schedule", "settings"), [case[:2] for case in CASES], ids=[case[0] for case in CASES]
)
@pytest.mark.parametrize(("total", "per_epoch"), [(1, 1), (2, 5000), (W, 3), (W + 1, 1), (3000, 2)])
def test_any_length_gives_rates_between_zero_and_the_peak(schedule, settings, total, per_epoch):
    found = rates({"schedule": schedule, "lr": B, **settings}, total, per_epoch)
    assert ((found >= 0) & (found <= B * 1.0001)).all()


def test_a_warm_up_can_be_given_in_epochs():
    assert np.array_equal(rates({"warmup": "2 epochs"}), rates({"warmup": 2 * S}))
