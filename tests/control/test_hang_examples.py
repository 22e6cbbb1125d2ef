"""When the machine takes a job for hung, and whom it names."""

import pytest
from gang import END, Gang

from ranklaunch.control import events as ev
from ranklaunch.control.known_errors import Blame


def test_an_explicit_step_limit_names_the_frozen_rank_whatever_is_printed():
    gang = Gang(timeouts={"step": 20})
    gang.steps(5, 1)
    gang.wait(15)
    gang.each(ev.Printed)
    assert gang.hangs_after(5)
    assert gang.send(ev.StacksTaken, {1: ["inner", "outer"]}, [1]) == END
    failure = gang.settle().cause.failure
    assert (failure.kind, failure.rank, failure.traceback) == ("hang", 1, "outer\ninner\n")
    assert failure.message == "hang: no step for 20 s (timeouts.step); its process is suspended"


def test_a_hang_is_declared_even_if_no_stacks_come():
    gang = Gang(timeouts={"start": 30})
    assert gang.hangs_after(30) and gang.wait(8) == END
    assert "no first step within 30 s (timeouts.start)" in gang.settle().cause.failure.message


@pytest.mark.parametrize(
    ("count", "every", "limit"),
    [(10, 1, 300), (10, 100, 1000), (1, 1, 900), (1, 3000, 30000), (5, 3000, 30000)],
    ids=["quick steps", "slow steps", "a second compilation", "a first rare report", "rare reports"],
)
def test_the_automatic_step_limit(count, every, limit):
    gang = Gang()
    gang.steps(count, every)
    assert gang.hangs_after(limit)


def test_a_pause_of_a_minute_is_no_hang_and_lengthens_the_limit():
    gang = Gang()
    gang.steps(10, 0.1)
    assert gang.wait(60) == gang.each(ev.Stepped, 11) == []
    assert gang.hangs_after(600)


def test_one_rank_s_validation_excuses_the_peers_that_wait_for_it():
    gang = Gang(recipe="digits")
    gang.steps(10, 1)
    for _ in range(10):
        gang.send(ev.EnteredPhase, 0, "validating")
        assert gang.wait(200) == []
    assert gang.hangs_after(100)


def test_a_script_that_prints_is_alive_for_the_automatic_limit():
    gang = Gang()
    gang.steps(10, 1)
    for _ in range(10):
        assert gang.wait(200) == gang.send(ev.Printed, 0) == []
    assert gang.hangs_after(300)


def test_a_script_that_never_showed_a_step_is_left_alone():
    assert Gang().wait(1e7) == []
    assert Gang(recipe="digits").hangs_after(900)
    assert Gang(timeouts={"step": 5}).hangs_after(900)


def test_a_script_may_prepare_for_long_before_it_connects():
    gang = Gang()
    gang.wait(5000)
    gang.each(ev.EnteredPhase, "connecting")
    assert gang.hangs_after(900)


def test_a_silent_rank_is_watched_once_the_reporting_one_has_finished():
    gang = Gang(timeouts={"step": 20})
    for step in range(10):
        assert gang.send(ev.Stepped, 0, step) == gang.wait(15) == []
    gang.send(ev.AtBarrier, 0, True)
    assert gang.hangs_after(20)


TIMED_OUT = {"blame": Blame.VICTIM, "is_time_out": True}


def test_a_collectives_time_out_is_a_hang_of_the_rank_that_is_behind():
    gang = Gang(4)
    gang.steps(3, 1)
    for rank in (0, 1, 3):
        gang.send(ev.Stepped, rank, 4)
    gang.fail(3, **TIMED_OUT)
    assert gang.wait(1) == [ev.TakeStacks()]
    assert gang.fail(0, **TIMED_OUT) == []
    assert gang.send(ev.StacksTaken, {2: ["read (data.py:9)"]}, []) == END
    cause = gang.settle().cause
    assert (cause.failure.kind, cause.failure.rank, cause.others) == ("hang", 2, (((0, 3), "boom"),))
    assert cause.failure.message == "hang: rank 3 timed out in a collective; it is behind the others"


@pytest.mark.parametrize("is_late", [False, True])
def test_a_time_out_is_no_hang_where_a_rank_has_failed_of_itself(is_late):
    gang = Gang(3)
    gang.fail(0, **TIMED_OUT)
    assert not is_late or gang.wait(1) == [ev.TakeStacks()]
    gang.fail(1, "oom")
    assert gang.wait(1) == END and gang.settle().cause.failure.kind == "oom"


@pytest.mark.parametrize(("timeouts", "limit"), [({}, 900), ({"step": 20}, 20)])
def test_a_later_program_of_the_command_can_hang(timeouts, limit):
    gang = Gang(timeouts=timeouts)
    gang.steps(5, 1)
    gang.each(ev.AtBarrier, False)
    gang.each(ev.EnteredPhase, "continuing")
    assert gang.hangs_after(limit)


def test_a_later_program_that_prints_may_take_any_time():
    gang = Gang()
    gang.steps(5, 1)
    gang.each(ev.EnteredPhase, "continuing")
    assert all(gang.wait(800) == gang.send(ev.Printed, 0) == [] for _ in range(100))
