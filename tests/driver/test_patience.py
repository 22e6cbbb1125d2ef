"""How long the end of an attempt waits for a node's files."""

from ranklaunch.driver.patience import Patience
from ranklaunch.spec.model import Timeouts


class Agent:
    open_requests, signs_of_work = 1, 0


def seconds_waited(patience, works, only_outputs_remain=True):
    """None if it outlasts a day."""
    agent, idle = Agent(), Agent()
    idle.open_requests = 0
    for second in range(1, 86_400):
        agent.signs_of_work += works
        if given_up := patience.after_a_second([agent, idle], only_outputs_remain):
            assert given_up == [agent]
            return second
    return None


def test_only_a_node_that_does_nothing_is_given_up():
    assert [seconds_waited(Patience(Timeouts(storage=100)), works) for works in (0, 1)] == [101, None]


def test_a_clean_stop_still_collects_all_that_moves():
    patience = Patience(Timeouts(stop=40))
    patience.stop_requested(is_ending=False)
    assert [seconds_waited(patience, works) for works in (1, 0)] == [None, 41]


def test_a_stop_during_the_collection_waits_for_checkpoints_but_not_for_outputs():
    patience = Patience(Timeouts(stop=5))
    patience.stop_requested(is_ending=True)
    assert [seconds_waited(patience, 1, only_outputs) for only_outputs in (False, True)] == [None, 5]
