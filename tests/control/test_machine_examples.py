"""The state machine in the situations that users meet."""

import pytest
from gang import END, FULL_DISK, Gang

from ranklaunch.control import events as ev
from ranklaunch.control.failures import Failure
from ranklaunch.control.known_errors import Blame
from ranklaunch.control.machine import State


def test_ranks_leave_together():
    gang = Gang(3)
    assert gang.send(ev.AtBarrier, 2, True) == gang.send(ev.AtBarrier, 0, True) == []
    assert gang.send(ev.AtBarrier, 1, True) == [ev.ReleaseBarrier((2, 0, 1))]
    assert gang.each(ev.Exited, None) == END
    assert gang.settle() == ev.Finish("succeeded", 0)


def test_a_rank_that_skips_the_barrier_does_not_hold_the_others():
    gang = Gang()
    gang.send(ev.AtBarrier, 0, True)
    assert gang.send(ev.Exited, 1, None) == [ev.ReleaseBarrier((0,))]


def test_each_script_of_a_shell_command_has_its_own_barrier():
    gang = Gang()
    assert gang.each(ev.AtBarrier, False) == gang.each(ev.AtBarrier, False) == [ev.ReleaseBarrier((0, 1))]
    assert gang.wait(1e6) == []


@pytest.mark.parametrize("late", [(ev.Printed, 0), (ev.AtBarrier, 0, True), (ev.EnteredPhase, 0, "saving")])
def test_finished_ranks_that_never_exit_are_ended_and_succeed(late):
    gang = Gang()
    gang.each(ev.AtBarrier, True)
    gang.send(*late)
    assert gang.wait(59) == []
    assert gang.wait(2) == [ev.Tell("rank 0-1 finished but did not exit in 60 s", True), *END]
    assert gang.settle().state == "succeeded"


def test_the_scheduler_matters_only_until_the_ranks_have_finished():
    death = Failure("signal", "scheduler", 0)
    early, late = Gang(), Gang()
    late.each(ev.AtBarrier, True)
    for gang in (early, late):
        gang.send(ev.Exited, ev.SCHEDULER, death)
        gang.each(ev.Exited, None)
    assert (early.settle().cause.failure, late.settle().state) == (death, "succeeded")


def test_the_others_get_a_second_and_the_code_is_the_first_rank_s():
    gang = Gang(3)
    assert gang.fail(1, exit_code=3) == gang.wait(0.5) == gang.fail(2) == gang.wait(0.25) == []
    assert gang.wait(0.25) == END
    finish = gang.settle()
    assert (finish.state, finish.exit_code, finish.cause.failure.rank) == ("failed", 3, 1)


def test_back_off_doubles_up_to_a_minute_and_progress_resets_it():
    gang, delays = Gang(retry={"max": 20, "backoff": 10, "without_progress": 9}), []
    for makes_progress in (False, False, False, False, True, False):
        if makes_progress:
            gang.each(ev.Stepped, 1)
        delays.append(delay := gang.crash().delay)
        assert not delay or gang.wait(delay - 0.5) == []
        gang.start(after=0.5)
    assert delays == [10, 20, 40, 60, 0, 10]


@pytest.mark.parametrize(
    ("retry", "failure", "attempts", "verdict"),
    [
        ({}, {}, 1, ""),
        ({"max": 2}, {}, 3, "retry.max allows 2 restart(s)"),
        ({"max": 9, "without_progress": 2}, {}, 3, "2 attempts in a row made no progress"),
        ({"max": 9}, {"retry": False}, 1, "another attempt would fail in the same way"),
        ({"max": 9}, {"kind": "node_lost"}, 1, "retry.node_losses allows 0"),
        ({"node_losses": 2}, {"kind": "node_lost"}, 3, "retry.node_losses allows 2"),
    ],
)
def test_giving_up(retry, failure, attempts, verdict):
    gang = Gang(retry=retry)
    gang.each(ev.Stepped, 5)
    while isinstance(outcome := gang.crash(**failure), ev.Restart):
        gang.start(after=60)
        gang.each(ev.Stepped, 5)
    assert (outcome.state, gang.machine.attempt) == ("failed", attempts)
    assert outcome.cause.verdict.startswith(verdict) and bool(verdict) == bool(outcome.cause.verdict)


@pytest.mark.parametrize("code", [2, 126, 127])
def test_a_usage_error_is_retried_only_if_training_had_begun(code):
    before, after = Gang(retry={"max": 1}), Gang(retry={"max": 1})
    after.steps(1, 1)
    assert before.crash(exit_code=code).exit_code == code
    assert isinstance(after.crash(exit_code=code), ev.Restart)


def test_a_full_disk_prevents_a_restart_even_if_it_was_not_the_cause():
    gang = Gang(retry={"max": 3})
    gang.fail()
    gang.send(ev.Failed, FULL_DISK)
    gang.wait(1)
    cause = gang.settle().cause
    assert (cause.failure.message, cause.verdict) == ("boom", FULL_DISK.message)


def test_a_stop_waits_for_the_last_checkpoint():
    gang = Gang()
    assert (gang.stop(130), gang.stop(143)) == ([ev.AskToStop()], [])
    gang.send(ev.StopAgreed)
    assert gang.each(ev.Exited, None) == END
    assert gang.send(ev.CheckpointArrived, 0, 7) == [ev.Commit(7)]
    assert gang.settle() == ev.Finish("stopped", 130)


def test_whoever_is_left_at_the_stop_limit_is_killed():
    gang = Gang(3, timeouts={"stop": 10})
    gang.stop()
    gang.fail(1, "signal", exit_code=143)
    assert gang.wait(9) == []
    assert gang.wait(1) == [ev.Tell("killing rank 0,2: still running at timeouts.stop", True), *END]
    assert gang.send(ev.Settled) == [ev.Finish("stopped", 143)]


def test_a_full_disk_during_a_stop_is_told():
    gang = Gang()
    gang.stop()
    gang.send(ev.Failed, FULL_DISK)
    gang.each(ev.Exited, None)
    told, finish = gang.send(ev.Settled)
    assert FULL_DISK.message in told.text and finish.state == "stopped"


def test_a_second_interrupt_ends_at_once():
    gang = Gang()
    gang.stop(130)
    assert gang.stop(130, at_once=True) == [ev.Finish("stopped", 130)]


def test_a_stop_during_back_off_or_start_up():
    waiting, starting = Gang(retry={"max": 1}), Gang(retry={"max": 1})
    waiting.crash(), starting.crash(), starting.wait(1)
    assert waiting.stop() == [ev.Finish("stopped", 143)]
    assert starting.machine.state is State.STARTING
    assert (starting.stop(), starting.settle()) == (END, ev.Finish("stopped", 143))


def test_a_stop_while_stacks_are_taken():
    gang = Gang(timeouts={"start": 5})
    assert gang.hangs_after(5)
    assert (gang.stop(), gang.settle()) == (END, ev.Finish("stopped", 143))


@pytest.mark.parametrize(("restarts", "state"), [(0, "failed"), (1, "stopped")])
def test_a_stop_after_a_failure_only_cancels_the_restart(restarts, state):
    gang = Gang(retry={"max": restarts})
    gang.fail()
    assert (gang.stop(), gang.wait(1), gang.settle().state) == ([], END, state)


def test_a_stop_after_the_last_rank_has_left_spoils_nothing():
    gang = Gang()
    gang.each(ev.Exited, None)
    assert (gang.stop(), gang.settle().state) == ([], "succeeded")


def test_a_script_that_ignores_its_checkpoint_is_warned_and_pushes_nothing_out():
    gang = Gang(from_step=50)
    [warning] = gang.each(ev.Stepped, 1)
    assert "start again at 1" in warning.text
    assert gang.send(ev.CheckpointArrived, 0, 10)[-1] == ev.Commit(10, set_aside=True)
    assert gang.send(ev.CheckpointArrived, 0, 20) == [ev.Commit(20, set_aside=True)]
    assert gang.send(ev.CheckpointArrived, 0, 60) == [ev.Commit(60)]


def test_a_checkpoint_that_not_all_ranks_saved_is_told():
    gang = Gang(checkpoints={"ranks": "all"})
    assert gang.each(ev.CheckpointArrived, 5) == [ev.Commit(5)]
    assert gang.send(ev.CheckpointArrived, 0, 9) == gang.send(ev.CheckpointArrived, 0, 9) == []
    gang.each(ev.Exited, None)
    assert "not every rank saved step 9" in gang.send(ev.Settled)[0].text


@pytest.mark.parametrize(
    ("fields", "digests", "state", "replicas"),
    [
        ({}, ["ax", "ax"], "succeeded", "identical"),
        ({}, ["ax", "bx"], "succeeded", "diverged"),
        ({"recipe": "digits", "retry": {"max": 3}}, ["ax", "bx"], "failed", "diverged"),
        ({}, ["ax", "by"], "succeeded", "unchecked"),
        ({}, ["ax"], "succeeded", "unchecked"),
        ({"check_replicas": False}, ["ax", "bx"], "succeeded", "unchecked"),
    ],
)
def test_replicas(fields, digests, state, replicas):
    gang = Gang(**fields)
    for rank, (digest, basis) in enumerate(digests):
        gang.send(ev.Digested, rank, digest, basis)
    gang.each(ev.Exited, None)
    *told, finish = gang.send(ev.Settled)
    assert (finish.state, finish.replicas) == (state, replicas)
    assert ["DIVERGED" in t.text for t in told] == [True] * ((state, replicas) == ("succeeded", "diverged"))


def test_ranks_that_were_cut_short_have_not_diverged():
    stopped, failed = Gang(), Gang(recipe="digits", retry={"max": 1})
    stopped.stop()
    for gang in (stopped, failed):
        gang.send(ev.Digested, 0, "a", "x")
        gang.send(ev.Digested, 1, "b", "x")
    stopped.each(ev.Exited, None)
    assert stopped.send(ev.Settled) == [ev.Finish("stopped", 143)]
    assert isinstance(failed.crash(blame=Blame.VICTIM), ev.Restart)


@pytest.mark.parametrize(("size", "joins", "warnings"), [(2, False, 1), (2, True, 0), (1, False, 0)])
def test_ranks_that_each_train_alone_are_warned_once(size, joins, warnings):
    gang = Gang(size)
    if joins:
        gang.each(ev.Joined)
    gang.each(ev.MadeOptimizer)
    told = gang.each(ev.Stepped, 1) + gang.each(ev.Stepped, 2)
    assert ["believes that it is rank 0" in action.text for action in told] == [True] * warnings


def test_ranks_that_each_trained_alone_are_no_identical_replicas():
    gang = Gang()
    gang.each(ev.MadeOptimizer)
    gang.each(ev.Digested, "equal", "basis")
    gang.each(ev.Exited, None)
    told, finish = gang.send(ev.Settled)
    assert "trains alone" in told.text and finish.replicas == "unchecked"


def test_ranks_that_save_at_different_steps_are_told_while_they_run():
    gang = Gang(checkpoints={"ranks": "all"})
    assert gang.send(ev.CheckpointArrived, 0, 10) == gang.send(ev.CheckpointArrived, 1, 11) == []
    [warning] = gang.send(ev.CheckpointArrived, 0, 20)
    assert "not every rank saved step 10: not kept" in warning.text
    assert gang.send(ev.CheckpointArrived, 1, 21) == []


@pytest.mark.parametrize(("retry", "attempts"), [({}, 1), ({"max": 2}, 3), ({"max": 1, "node_losses": 1}, 3)])
def test_either_budget_survives_the_death_of_ray(retry, attempts):
    gang = Gang(retry=retry)
    while isinstance(gang.crash(kind="ray_lost"), ev.Restart):
        gang.start(after=60)
    assert gang.machine.attempt == attempts


def test_a_stop_that_left_outputs_behind_is_no_success():
    gang = Gang()
    gang.each(ev.Exited, None)
    gang.stop()
    gang.send(ev.CutShort)
    assert gang.settle() == ev.Finish("stopped", 143)
