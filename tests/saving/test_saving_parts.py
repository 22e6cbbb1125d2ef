"""The parts of saving that need no job."""

import itertools
import types

import numpy as np
import pytest

import ranklaunch_worker as job
from ranklaunch.errors import InputError
from ranklaunch.spec.loading import load_spec
from ranklaunch_worker import protocol, session
from ranklaunch_worker.saving import schedule, seeking
from ranklaunch_worker.saving.state import Misfit, State
from trainer_run import own_environment  # noqa: F401


def spec_with(tmp_path, text):
    return load_spec(tmp_path / "job.yaml", [], f"run: python train.py\n{text}")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("Auto", "auto"), ("500", 500), ("'500'", 500), ("10m", "600s"), ("1h 1.5s", "3601.5s")],
)
def test_every_as_it_is_typed(tmp_path, typed, meant):
    assert spec_with(tmp_path, f"checkpoints: {{every: {typed}}}").checkpoints.every == meant
    assert spec_with(tmp_path, f"checkpoints: {{every: {meant}}}").checkpoints.every == meant


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *(
            (f"checkpoints: {{every: {typed}}}", "expected auto")
            for typed in (0, -5, 2.5, "true", "2 epochs", "5ms")
        ),
        ("checkpoints: {every: 5, watch: out/*}", "checkpoints.watch has the script do it"),
        ("checkpoints: {every: 5}\nresume_args: --resume", "resume_args has the script do it"),
        ("checkpoints: {every: 5}\nresources: {nodes: 2, min_nodes: 1}", "min_nodes cannot apply"),
    ],
)
def test_an_every_that_cannot_work(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"checkpoints.every: .*{cause}"):
        spec_with(tmp_path, text)


def timed_saves(monkeypatch, every, step_seconds, cost=0.0, delay=0.1, leap=1, seconds=600):
    """When a rank saves, in simulated time, if the driver's order takes `delay`."""
    now, proposals, times = 0.0, [], []
    channel = types.SimpleNamespace(
        send=lambda kind, step: proposals.append((now + delay, step)),
        new_save_orders=lambda: {proposals.pop()[1]: False} if proposals and proposals[0][0] <= now else {},
    )
    monkeypatch.setattr(session, "channel", channel)
    monkeypatch.setattr(schedule, "time", types.SimpleNamespace(monotonic=lambda: now))
    plan = schedule.Schedule(every)
    for step in itertools.count(0, leap):
        if plan.timed_save(step):
            times.append(now)
            plan.cost = cost
        if (now := now + step_seconds) > seconds:
            return np.diff(times)


@pytest.mark.parametrize(
    ("every", "options", "interval"),
    [
        ("auto", {"step_seconds": 0.01}, 1),
        ("auto", {"step_seconds": 0.01, "cost": 0.375}, 25),
        ("auto", {"step_seconds": 5}, 5),
        ("auto", {"step_seconds": 0.01, "delay": 3}, 4),
        ("60s", {"step_seconds": 0.3}, 60),
        ("60s", {"step_seconds": 2, "leap": 100}, 60),
    ],
)
def test_saves_come_as_often_as_is_asked_or_affordable(monkeypatch, every, options, interval):
    assert timed_saves(monkeypatch, every, **options)[1:] == pytest.approx(interval, rel=0.05)


def test_save_orders_are_read_once(tmp_path):
    channel = protocol.Channel(tmp_path / "channel")
    channel.create()
    channel.order_save(7, True)
    channel.order_save(9, False)
    assert (channel.new_save_orders(), channel.new_save_orders()) == ({7: True, 9: False}, {})


def test_data_that_is_too_slow_to_replay_jumps_and_says_so(monkeypatch):
    import mindspore as ms

    def rest_from(epoch, index):
        ms.set_seed(1)
        data = ms.dataset.NumpySlicesDataset(np.arange(12), ["x"], shuffle=True).batch(2)
        iterator = seeking.in_pipeline(data, lambda: data.create_tuple_iterator(num_epochs=3), epoch, index)
        return [row.asnumpy().tolist() for _ in range(epoch, 3) for (row,) in iterator]

    monkeypatch.setattr(session, "warn", (warnings := []).append)
    whole = rest_from(0, 0)
    assert (rest_from(1, 2), rest_from(2, 0), warnings) == (whole[8:], whole[12:], [])
    monkeypatch.setattr(seeking, "LONGEST_REPLAY", -1)
    monkeypatch.setattr(seeking, "_JUDGED_AFTER", -1)
    assert (rest_from(1, 2), rest_from(2, 0)) == (whole[8:], whole[12:])
    assert "random augmentation, if it has any, differs" in warnings[0]


def round_trip(folder, make, change):
    """A fresh set of objects, restored from another that has changed."""
    states, made = (State(), State()), (make(), make())
    for state, owners in zip(states, made, strict=True):
        state.use(owners)
    change(*made[0])
    states[0].snapshot().write(folder)
    states[1].restore(folder, is_strict=True)
    return made


def test_schedules_scalers_buffers_and_nets_of_equal_names_are_restored(tmp_path):
    import mindspore as ms
    from mindspore.experimental import optim

    def make():
        one, other = ms.nn.Dense(2, 2), ms.nn.Dense(2, 2, dtype=ms.float16)
        one.register_buffer("seen", ms.Tensor([0.0]))
        optimizer = optim.SGD(one.trainable_params(), 0.5)
        rates, scaler = optim.lr_scheduler.StepLR(optimizer, 1), ms.amp.DynamicLossScaler(8, 2, 1)
        return one, other, optimizer, rates, scaler, np.random.default_rng(1), []

    def change(one, other, optimizer, rates, scaler, generator, history):
        ms.ops.assign(one.seen, ms.Tensor([3.0]))
        rates.step()
        scaler.adjust(ms.Tensor(False))
        history.append(generator.random())

    def values(one, other, optimizer, rates, scaler, generator, history):
        tensors = one.weight, one.seen, other.weight, optimizer.param_groups[0]["lr"], rates.last_epoch
        return [t.asnumpy().tolist() for t in (*tensors, scaler.scale_value)], generator.random(), history

    saved, restored = round_trip(tmp_path, make, change)
    assert values(*restored) == values(*saved) != values(*make())


def test_a_setting_that_the_user_has_changed_stands(tmp_path, monkeypatch):
    import mindspore as ms

    monkeypatch.setattr(session, "note", (notes := []).append)
    rates = iter([0.1, 0.5])

    def make():
        rate = next(rates)
        return ms.nn.SGD(ms.nn.Dense(2, 2).trainable_params(), rate), {"limit": rate, "count": 0}

    _, (optimizer, tally) = round_trip(tmp_path, make, lambda _, tally: tally.update(count=4))
    assert (optimizer.learning_rate.asnumpy(), tally) == (0.5, {"limit": 0.5, "count": 4})
    assert "another learning rate" in notes[0]


def test_another_optimizer_is_refused(tmp_path):
    import mindspore as ms

    kinds = iter([ms.nn.SGD, ms.nn.Adagrad])
    with pytest.raises(Misfit, match="it holds no Adagrad"):
        round_trip(tmp_path, lambda: [next(kinds)(ms.nn.Dense(2, 2).trainable_params())], lambda _: None)


@pytest.mark.parametrize("owner", [5, np.zeros(2), {"step": lambda: 1}])
def test_what_cannot_be_restored_in_place_is_refused(owner):
    with pytest.raises(session.UsageError, match="put numbers or tensors into a dict"):
        State().use([owner])


@pytest.mark.parametrize(("epochs", "expected"), [(1, []), (2, [0, 1])])
def test_the_samplers_epoch_is_set_unless_the_script_loops_over_epochs(epochs, expected):
    class Loader(list):
        sampler = types.SimpleNamespace(set_epoch=(told := []).append)

    list(job.steps(Loader("a"), epochs, [{}]))
    assert Loader.told == expected


def test_steps_without_the_launcher():
    assert list(job.steps("ab", epochs=2, state=[{}])) == [(1, "a"), (2, "b"), (3, "a"), (4, "b")]
    for arguments, cause in (
        ((iter("ab"), 1, [{}]), "iterator"),
        (("ab", 1), "what to save"),
        (("ab", 0.5, [{}]), "whole"),
    ):
        with pytest.raises(session.UsageError, match=cause):
            job.steps(*arguments)
