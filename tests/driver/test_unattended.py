"""A run that nobody watches: its time limit, losses that go wrong, and telling its owner."""

import asyncio
import json
import math
import time

import pytest
from test_driver import crash, of_kind, training

from ranklaunch.api.jobs import spec_to_resume
from ranklaunch.control.losses import ReplayAudit
from ranklaunch.errors import InputError
from ranklaunch.store.mirror import Mirror
from ranklaunch.store.objects import Location
from ranklaunch.store.writer import RunWriter
from ranklaunch.wire import events as ev
from simulation.clock import run_in_no_time
from simulation.made_up import Job


def warnings_of(run):
    return [event["text"] for event in of_kind(run, "warning")]


def test_the_time_limit_stops_with_a_checkpoint_and_counts_across_resumes(drive):
    status = drive(training(steps=100), timeouts={"total": "22s"})
    assert (status["state"], status["exit_code"], status["cause"]["kind"]) == ("stopped", 124, "time_limit")
    assert 20 <= status["checkpoints"][-1]["step"] == status["step"] <= 25
    drive.run.start_file.write_text(json.dumps({"target": {}, "code": {}}))
    workdir = f"workdir={drive.job.spec.workdir}"
    with pytest.raises(InputError, match=r"has used up timeouts\.total"):
        spec_to_resume(drive.run, [workdir])
    assert spec_to_resume(drive.run, [workdir, "timeouts.total=1m"]).timeouts.total == 60


def with_losses(loss_at, steps=30, crashes=(), **more):
    """It saves every fifth step. Attempt N crashes after the Nth of `crashes`."""

    async def program(rank):
        for step in range(rank.saved_step() + 1, steps + 1):
            await rank.step(step)
            rank.tell(ev.Metrics(*rank.who, [(time.time(), step, {"g_loss": loss_at(rank, step), **more})]))
            if rank.number == 0 and step % 5 == 0:
                rank.save(step)
            if (step,) == crashes[rank.attempt - 1 : rank.attempt]:
                await crash(rank)

    return program


def test_a_finite_loss_beside_does_not_hide_one_that_is_not(drive):
    status = drive(with_losses(lambda rank, step: math.nan if step >= 11 and rank.number == 2 else 1.0))
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [5, 10, 25, 30]
    assert status["non_finite"] == {
        "step": 11,
        "rank": 2,
        "host": "host-1",
        "name": "g_loss",
        "last_finite_step": 10,
        "is_certain": True,
    }
    [warning] = warnings_of(drive.run)
    assert "rank 2 has not been finite since step 11" in warning and "step 10 is from before" in warning


def test_the_good_checkpoint_outlasts_a_restart(drive):
    program = with_losses(lambda _, step: math.inf if step >= 8 else 1.0, crashes=(18,))
    status = drive(program, retry={"max": 1})
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [5, 25, 30]


def test_an_overflow_is_no_nan(drive):
    status = drive(with_losses(lambda _, step: math.inf if step in (1, 2, 15) else 1.0))
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [25, 30]
    assert (status["non_finite"], warnings_of(drive.run)) == (None, [])


def stored(status):
    return [checkpoint["step"] for checkpoint in status["checkpoints"]]


def starts_of(run):
    return [event["from_step"] for event in of_kind(run, "attempt")]


def nan_from(first, attempts=(1, 2, 3, 4)):
    """Rank 3 has it a step before the others."""
    return lambda rank, step: (
        math.nan if rank.attempt in attempts and step >= first + (rank.number != 3) else 1.0
    )


def test_with_keep_1_a_checkpoint_stays_until_the_next_has_given_a_finite_loss(drive):
    seen = {}

    def loss_at(rank, step):
        seen[step] = drive.run.checkpoints.steps()
        return math.nan if step >= 21 else 1.0

    status = drive(with_losses(loss_at), checkpoints={"keep": 1})
    assert (seen[14], seen[19], stored(status)) == ([10], [15], [15, 20, 30])


def test_with_keep_1_a_run_that_ends_well_keeps_one(drive):
    assert stored(drive(with_losses(lambda *_: 1.0), checkpoints={"keep": 1})) == [30]


def test_on_nan_stop_ends_the_run_at_once_and_leaves_only_good_checkpoints_in_view(drive):
    status = drive(with_losses(nan_from(14)), retry={"on_nan": "stop", "max": 3})
    cause = status["cause"]
    assert (status["state"], status["attempts"], stored(status)[-1]) == ("failed", 1, 10)
    assert (cause["kind"], cause["step"], cause["rank"], cause["host"]) == ("nan", 14, 3, "host-1")
    assert status["step"] <= 17 and list(drive.run.checkpoints.root.glob("nan-15-*"))


@pytest.mark.parametrize(("first", "goes_back_to"), [(13, 10), (11, 5), (6, 5), (3, None)])
def test_a_nan_that_comes_once_is_replayed_from_weights_that_are_known_to_be_sound(
    drive, first, goes_back_to
):
    status = drive(with_losses(nan_from(first, attempts=[1])), retry={"on_nan": "replay"})
    assert (status["state"], status["non_finite"], stored(status)) == ("succeeded", None, [25, 30])
    assert (starts_of(drive.run), status["restarts"]) == ([None, goes_back_to], {"nan": 1})
    *others, warning = warnings_of(drive.run)
    assert f"passed step {first} " in warning and "Rank 3 on host-1 showed it first" in warning
    assert ["starts over" in text for text in others] == [True] * (goes_back_to is None)


def test_a_nan_that_comes_back_is_the_trainings_own(drive):
    status = drive(with_losses(nan_from(13)), retry={"on_nan": "replay", "max": 5})
    cause = status["cause"]
    assert (status["attempts"], cause["kind"], cause["step"], stored(status)[-1]) == (2, "nan", 13, 10)
    assert "the training's own" in cause["gave_up"] and status["excluded_nodes"] == []


def test_a_later_nan_gets_a_replay_of_its_own(drive):
    program = with_losses(lambda rank, step: math.nan if (rank.attempt, step) in ((1, 8), (2, 23)) else 1.0)
    assert drive(program, retry={"on_nan": "replay"})["state"] == "succeeded"
    assert starts_of(drive.run) == [None, 5, 20]


@pytest.mark.parametrize("sign", [{"loss_scale": 1024.0}, {"overflow": 1.0}])
@pytest.mark.parametrize(("last", "state"), [(16, "succeeded"), (60, "failed")])
def test_under_loss_scaling_only_a_lasting_nan_counts(drive, sign, last, state):
    program = with_losses(lambda _, step: math.inf if 12 <= step <= last else 1.0, steps=60, **sign)
    status = drive(program, retry={"on_nan": "stop"})
    assert (status["state"], stored(status)[-1]) == (state, 10 if state == "failed" else 60)


@pytest.mark.parametrize(("error", "kind"), [("the loss is not finite", "nan"), ("bad label", "exception")])
def test_a_trainer_that_gives_up_on_its_nan_has_failed_of_that(drive, error, kind):
    async def program(rank):
        await with_losses(nan_from(8), steps=10, loss_scale=8.0)(rank)
        raise FloatingPointError(error)

    assert drive(program, retry={"on_nan": "stop"})["cause"]["kind"] == kind


def test_a_checkpoint_with_the_nan_leaves_the_mirror_too(tmp_path):
    job = Job(tmp_path, {}, with_losses(nan_from(13), steps=15))
    run_in_no_time(job.drive())
    job.run.start_file.write_text(json.dumps({"target": {}, "code": {}}))
    Mirror(job.run, place := Location(str(tmp_path / "mirror"), {})).push(everything=True)
    job.run.checkpoints.quarantine(15, "nan")
    Mirror(job.run, place).push(everything=True)
    assert [folder.name for folder in (tmp_path / "mirror/checkpoints").iterdir()] == ["10"]


def test_an_overflow_at_the_last_step_costs_no_checkpoint(drive):
    program = with_losses(lambda _, step: math.inf if step == 30 else 1.0, loss_scale=1024.0)
    status = drive(program, retry={"on_nan": "stop"})
    assert (status["state"], stored(status)[-1]) == ("succeeded", 30)


def resume(job, **resources):
    job.writer = RunWriter(job.run)
    job.writer.resume(job.run.spec_file.read_text(), [])
    job.spec = job.spec.model_copy(update={"resources": job.spec.resources.model_copy(update=resources)})
    return run_in_no_time(job.drive())


def test_a_nan_is_over_even_if_its_rank_is_no_longer_there(drive):
    drive(with_losses(nan_from(13, attempts=[1])), retry={"on_nan": "stop"})
    status = resume(drive.job, nodes=1)
    assert (status["state"], status["non_finite"], stored(status)) == ("succeeded", None, [25, 30])


def test_after_a_resume_the_checkpoint_stays_until_a_rare_loss_has_come(drive):
    async def program(rank):
        for step in range(rank.saved_step() + 1, 61):
            await asyncio.sleep(1)
            if step % 20 == 0:
                rank.tell(
                    ev.Metrics(*rank.who, [(time.time(), step, {"loss": math.nan if step > 20 else 1.0})])
                )
            if rank.number == 0 and step % 5 == 0:
                rank.save(step)
            if (rank.attempt, step) == (1, 22):
                await crash(rank)

    drive(program)
    assert stored(resume(drive.job))[0] == 20


def test_a_driver_that_takes_over_waits_for_its_nodes(tmp_path):
    job = Job(tmp_path, {"resources": {"nodes": 2}, "retry": {"node_losses": 1}}, training())

    async def drive_with_a_late_node():
        asyncio.get_running_loop().call_later(30, job.nodes.append, job.nodes.pop())
        return await job.drive(takes_over=True)

    assert run_in_no_time(drive_with_a_late_node())["state"] == "succeeded"


def failing(error, times=99):
    async def program(rank):
        await rank.step(rank.attempt)
        if rank.number == 3 and rank.attempt <= times:
            raise ValueError(error)
        await rank.step(rank.attempt + 1)

    return program


@pytest.mark.parametrize(
    ("rules", "most", "attempts"),
    [
        ([{"match": "out of memory (card 3)", "then": "fail"}], 2, 1),
        ([{"match": "out.*card [0-9]", "then": "fail"}, {"exit_code": 1, "then": "restart"}], 2, 1),
        ([{"match": "out of memory", "exit_code": 75, "then": "fail"}], 2, 3),
        ([{"exit_code": 1, "then": "restart"}], 0, 5),
        ([{"exit_code": 1, "then": "restart"}], 1, 2),
        ([{"exit_code": 75, "then": "restart"}], 0, 1),
    ],
)
def test_the_first_rule_that_fits_decides(drive, rules, most, attempts):
    status = drive(failing("out of memory (card 3)", times=4), retry={"max": most, "rules": rules})
    assert status["attempts"] == attempts


def test_a_rule_restarts_what_would_not_be_retried(drive):
    retry = {"max": 1, "rules": [{"match": "EI0004", "then": "restart"}]}
    assert drive(failing("EI0004", times=1), retry=retry)["state"] == "succeeded"


@pytest.mark.parametrize(
    ("earlier", "retry", "state"),
    [
        ({}, {"max": 1}, "succeeded"),
        ({"signal": 1}, {"max": 1}, "failed"),
        ({"signal": 1, "nan": 4}, {"max": 1, "node_losses": 1}, "succeeded"),
        ({"driver_lost": 2}, {"max": 1, "node_losses": 1}, "failed"),
        ({"node_lost": 1}, {"node_losses": 1}, "failed"),
    ],
)
def test_a_driver_that_takes_over_goes_on_within_the_lost_ones_budget(tmp_path, earlier, retry, state):
    job = Job(tmp_path, {"retry": retry}, training())
    job.writer.write_status(job.run.stored_status() | {"attempts": 3, "restarts": earlier})
    status = run_in_no_time(job.drive(takes_over=True))
    [cause] = [status["cause"]] if state == "failed" else [e["cause"] for e in of_kind(job.run, "restart")]
    assert (status["state"], cause["kind"], bool(cause["gave_up"])) == (
        state,
        "driver_lost",
        state == "failed",
    )


@pytest.mark.parametrize(
    ("wrong_at", "words"),
    [(None, None), ((2, 6), "an incomplete resume"), ((3, 17), "silent corruption"), ((2, 8), None)],
)
def test_repeated_steps_are_compared_with_their_first_time(drive, wrong_at, words):
    program = with_losses(
        lambda rank, step: 2.0 if (rank.attempt, step) == wrong_at else 1.0, crashes=(9, 19)
    )
    drive(program, retry={"max": 2})
    assert [words in text for text in warnings_of(drive.run)] == [True] * bool(words)


@pytest.mark.parametrize(("ranks", "from_step", "loss"), [(3, 5, 9.0), (2, -1, 9.0), (2, 5, 1.00001)])
def test_another_world_size_a_new_start_and_a_cards_noise_are_no_alarm(ranks, from_step, loss):
    audit = ReplayAudit()
    audit.begin_attempt(2, -1)
    for step in range(9):
        audit.observe(0, step, {"loss": 1.0})
    audit.begin_attempt(ranks, from_step)
    assert audit.observe(0, from_step + 1, {"loss": loss}) is None


@pytest.mark.in_process
def test_the_owner_hears_of_each_restart_and_of_the_end(project):
    run = '[ "$LAUNCH_ATTEMPT" = 2 ] || python -c \'raise ValueError("$(touch hit)")\''
    notify = 'cat >>statuses; echo "$LAUNCH_EVENT $LAUNCH_MESSAGE" >>told'
    project.launch(project.spec(ranks=1, framework="none", run=run, retry={"max": 1}, notify=notify))
    status = project.status()
    told = [
        f"restart {status['id']}: restart: ValueError: $(touch hit)",
        f"succeeded {status['id']}: succeeded",
    ]
    assert (project.folder / "told").read_text().splitlines() == told
    during, after = map(json.loads, (project.folder / "statuses").read_text().splitlines())
    assert (during["state"], during["attempts"], after) == ("running", 1, status)
    assert not (project.folder / "hit").exists()


@pytest.mark.in_process
@pytest.mark.parametrize(
    ("notify", "words"),
    [
        (["./missing.sh"], "exit code 127"),
        ("echo no route; exit 7", "exit code 7: no route"),
        ("sleep 600", "killed"),
    ],
)
def test_a_notify_that_fails_or_hangs_does_no_harm(project, notify, words):
    project.command[-1] = project.command[-1].replace(
        "import simulation",
        "from ranklaunch.driver import notifying; notifying.LIMIT_SECONDS = 3; import simulation",
    )
    done = project.launch(project.spec(ranks=1, framework="none", run="true", notify=notify))
    assert words in done.stderr and project.status()["state"] == "succeeded"
    assert project.processes() == []
