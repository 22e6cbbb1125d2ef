"""A run that nobody watches: its time limit, losses that go wrong, and telling its owner."""

import json
import math
import time

import pytest
from test_driver import crash, drive, of_kind, training  # noqa: F401

from ranklaunch.api.jobs import spec_to_resume
from ranklaunch.control.losses import ReplayAudit
from ranklaunch.errors import InputError
from ranklaunch.wire import events as ev


def warnings_of(run):
    return [event["text"] for event in of_kind(run, "warning")]


def test_the_time_limit_stops_with_a_checkpoint_and_counts_across_resumes(drive):  # noqa: F811
    status = drive(training(steps=100), timeouts={"total": "22s"})
    assert (status["state"], status["exit_code"], status["cause"]["kind"]) == ("stopped", 124, "time_limit")
    assert 20 <= status["checkpoints"][-1]["step"] == status["step"] <= 25
    drive.run.start_file.write_text(json.dumps({"target": {}, "code": {}}))
    workdir = f"workdir={drive.job.spec.workdir}"
    with pytest.raises(InputError, match=r"has used up timeouts\.total"):
        spec_to_resume(drive.run, [workdir])
    assert spec_to_resume(drive.run, [workdir, "timeouts.total=1m"]).timeouts.total == 60


def with_losses(loss_at, steps=30, crashes=()):
    """It saves every fifth step. Attempt N crashes after the Nth of `crashes`."""

    async def program(rank):
        for step in range(rank.saved_step() + 1, steps + 1):
            await rank.step(step)
            rank.tell(ev.Metrics(*rank.who, [(time.time(), step, {"g_loss": loss_at(rank, step)})]))
            if rank.number == 0 and step % 5 == 0:
                rank.save(step)
            if (step,) == crashes[rank.attempt - 1 : rank.attempt]:
                await crash(rank)

    return program


def test_a_finite_loss_beside_does_not_hide_one_that_is_not(drive):  # noqa: F811
    status = drive(with_losses(lambda rank, step: math.nan if step >= 11 and rank.number == 2 else 1.0))
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [5, 10, 25, 30]
    assert status["non_finite"] == {"step": 11, "rank": 2, "name": "g_loss", "last_finite_step": 10}
    [warning] = warnings_of(drive.run)
    assert "rank 2 has not been finite since step 11" in warning and "step 10 is from before" in warning


def test_the_good_checkpoint_outlasts_a_restart(drive):  # noqa: F811
    program = with_losses(lambda _, step: math.inf if step >= 8 else 1.0, crashes=(18,))
    status = drive(program, retry={"max": 1})
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [5, 25, 30]


def test_an_overflow_is_no_nan(drive):  # noqa: F811
    status = drive(with_losses(lambda _, step: math.inf if step in (1, 2, 15) else 1.0))
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [25, 30]
    assert (status["non_finite"], warnings_of(drive.run)) == (None, [])


@pytest.mark.parametrize(
    ("wrong_at", "words"),
    [(None, None), ((2, 6), "an incomplete resume"), ((3, 17), "silent corruption"), ((2, 8), None)],
)
def test_repeated_steps_are_compared_with_their_first_time(drive, wrong_at, words):  # noqa: F811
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
