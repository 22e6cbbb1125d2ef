"""What must hold for the state machine whatever it hears, in whatever order.

Each seed makes one history. Its events are mostly those that a live gang could send next, since uniform
noise would rarely get past the start; the rest are late, repeated, misplaced or from another attempt.
"""

import copy
import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest

from ranklaunch.control import events as ev
from ranklaunch.control.failures import Failure
from ranklaunch.control.known_errors import Blame
from ranklaunch.control.machine import Machine, State
from ranklaunch.spec.model import JobSpec

SEEDS = range(1200)


@dataclass
class Turn:
    attempt: int
    state: State
    event: ev.Event
    now: float
    actions: list


class History:
    def __init__(self, seed):
        self.seed, self.turns, self.now = seed, [], 0.0
        pick = self._random = random.Random(seed)
        self.spec = JobSpec.model_validate(
            pick.choice([{"run": "train"}, {"recipe": "digits"}])
            | {
                "retry": {
                    "max": pick.choice([0, 1, 3, 9]),
                    "node_losses": pick.randint(0, 2),
                    "without_progress": pick.randint(1, 4),
                },
                "timeouts": {"step": pick.choice(["auto", 20]), "start": pick.choice(["auto", 60])},
                "checkpoints": {"ranks": pick.choice(["first", "all"])},
            }
        )
        self.machine = Machine(self.spec)
        self.size, self._step, self._stored = pick.randint(1, 3), 0, []
        self._stop_chance = pick.choice([0, 0, 0.04])
        self._failure_weight = pick.choice([0, 1, 3])
        for _ in range(pick.randint(0, 150)):
            self.send(self._any_event())
        self.at_the_cut = copy.deepcopy(self.machine), self.now
        self._drive_to_the_end()

    def send(self, event):
        machine = self.machine
        attempt, state = machine.attempt, machine.state
        actions = machine.handle(event, self.now)
        self.turns.append(Turn(attempt, state, event, self.now, actions))
        self._stored += [a.step for a in actions if isinstance(a, ev.Commit) and not a.set_aside]

    def actions(self, kind):
        return [(turn, action) for turn in self.turns for action in turn.actions if isinstance(action, kind)]

    def heard(self, attempt):
        """The turns in which an attempt heard its own events."""
        own = (t for t in self.turns if getattr(t.event, "attempt", None) == attempt == t.attempt)
        return [turn for turn in own if turn.state not in (State.WAITING, State.FINISHED)]

    def _any_event(self):
        pick, machine = self._random, self.machine
        if pick.random() < self._stop_chance:
            return ev.StopRequested(pick.choice([130, 143]), at_once=pick.random() < 0.15)
        if pick.random() < 0.2:
            self.now += pick.choice([0, 0.1, 0.1, 1, 5, 30, 100, 1e6, -3])
            return ev.Tick()
        if self.turns and pick.random() < 0.15:
            return pick.choice(self.turns[-pick.choice([3, 100]) :]).event
        if pick.random() < 0.1:
            return replace(self._news(), attempt=pick.randint(0, machine.attempt + 1))
        if machine.state is State.STARTING and pick.random() < 0.8:
            return self._started()
        if machine.state is State.ENDING and pick.random() < 0.4:
            return ev.Settled(machine.attempt)
        return self._news()

    def _started(self):
        if self._stored and self._random.random() < 0.2:
            self._stored = [step for step in self._stored if step != self._stored[-1]]  # it was damaged
        from_step = max(self._stored, default=None)
        self._step = from_step or 0
        return ev.Started(self.machine.attempt, self.size, from_step)

    def _news(self):
        pick, attempt = self._random, self.machine.attempt
        rank = pick.randrange(self.size) if pick.random() < 0.9 else pick.choice([ev.SCHEDULER, 7])
        self._step += pick.random() < 0.15
        failure = pick.choice(
            [Failure("exception", "boom", self.now, rank)] * 6
            + [Failure("node_lost", "gone", self.now, rank, blame=Blame.LOST)] * 2
            + [Failure("exit", "usage", self.now, rank, 2), Failure("setup", "no", self.now, retry=False)]
        )
        weighted = [
            (5, ev.Stepped(attempt, rank, self._step)),
            (6, ev.CheckpointArrived(attempt, rank, max(0, self._step - pick.choice([0, 0, 0, 2])))),
            (1, ev.EnteredPhase(attempt, rank, pick.choice(["connecting", "validating", "saving"]))),
            (0.5, ev.Printed(attempt, rank)),
            (0.3, ev.Joined(attempt, rank)),
            (0.3, ev.MadeOptimizer(attempt, rank)),
            (1, ev.Digested(attempt, rank, pick.choice("aab"), "basis")),
            (1, ev.AtBarrier(attempt, rank, pick.random() < 0.8)),
            (0.7, ev.Exited(attempt, rank, None)),
            (0.4 * self._failure_weight, ev.Exited(attempt, rank, failure)),
            (0.4 * self._failure_weight, ev.Failed(attempt, failure)),
            (0.4, ev.StopAgreed(attempt)),
            (0.4, ev.StacksTaken(attempt, {rank: ["f (train.py:1)"]}, [])),
            (0.3, ev.Settled(attempt)),
            (0.2, ev.Started(attempt, self.size, max(self._stored, default=None))),
        ]
        return pick.choices([event for _, event in weighted], [weight for weight, _ in weighted])[0]

    def _drive_to_the_end(self):
        """Only what the driver owes the machine, and ranks that leave well. No stop is needed."""
        for _ in range(12):
            state, attempt = self.machine.state, self.machine.attempt
            if state is State.STARTING:
                self.send(self._started())
            elif state is State.RUNNING:
                for rank in range(self.size):
                    self.send(ev.Exited(attempt, rank, None))
            elif state is State.ENDING:
                self.send(ev.Settled(attempt))
            else:
                self.now += 1000
                self.send(ev.Tick())
        for _ in range(10):
            self.send(self._any_event())


@pytest.fixture(scope="module")
def histories():
    return [History(seed) for seed in SEEDS]


def test_the_histories_reach_every_part_of_the_machine(histories):
    reached = Counter()
    for history in histories:
        seen = {type(action).__name__ for _, action in history.actions(object)}
        seen |= {f"stop while {t.state.name}" for t in history.turns if isinstance(t.event, ev.StopRequested)}
        seen |= {"set aside" for _, commit in history.actions(ev.Commit) if commit.set_aside}
        seen |= {f"restart after {restart.cause.failure.kind}" for _, restart in history.actions(ev.Restart)}
        for _, finish in history.actions(ev.Finish):
            verdict = finish.cause.verdict if finish.cause else ""
            seen |= {finish.state, finish.replicas}
            seen |= {word for word in ("retry.max", "node_losses", "without_progress") if word in verdict}
        reached.update(seen)
    wanted = [
        *("Restart", "Commit", "AskToStop", "TakeStacks", "ReleaseBarrier", "set aside"),
        *("succeeded", "failed", "stopped", "identical", "diverged"),
        *("retry.max", "node_losses", "without_progress"),
        *(f"restart after {kind}" for kind in ("hang", "exception", "node_lost")),
        *(f"stop while {state.name}" for state in State),
    ]
    assert {name: reached[name] for name in wanted if reached[name] < 3} == {}


def test_every_run_ends_once_and_nothing_follows(histories):
    for history in histories:
        kinds = [type(action) for _, action in history.actions(object)]
        assert kinds.count(ev.Finish) == 1 and kinds[-1] is ev.Finish, history.seed


def test_a_stop_ends_any_run_without_help_from_its_ranks(histories):
    for history in histories:
        machine, now = copy.deepcopy(history.at_the_cut)
        actions = machine.handle(ev.StopRequested(143), now)
        actions += machine.handle(ev.Tick(), now + 2e6)
        actions += machine.handle(ev.Settled(machine.attempt), now + 2e6)
        assert machine.state is State.FINISHED, history.seed
        assert not any(isinstance(action, ev.StartAttempt | ev.Restart) for action in actions), history.seed


def test_the_outcome_agrees_with_its_exit_code_and_cause(histories):
    for history in histories:
        [(last, finish)] = history.actions(ev.Finish)
        stops = [t.event.exit_code for t in history.turns if isinstance(t.event, ev.StopRequested)]
        assert (finish.cause is not None) == (finish.state == "failed"), history.seed
        assert (finish.exit_code == 0) == (finish.state == "succeeded"), history.seed
        assert finish.state != "stopped" or finish.exit_code == stops[0], history.seed
        assert isinstance(last.event, ev.Settled | ev.StopRequested), history.seed


def test_attempts_count_up_and_each_is_ended_before_the_next(histories):
    for history in histories:
        life = [action for _, action in history.actions(ev.StartAttempt | ev.EndAttempt | ev.Restart)]
        for position, action in enumerate(life):
            assert type(action) is (ev.StartAttempt, ev.EndAttempt, ev.Restart)[position % 3], history.seed
        assert life[::3] == [ev.StartAttempt(n + 1) for n in range(len(life[::3]))], history.seed


def test_committed_checkpoints_never_step_back(histories):
    for history in histories:
        newest = -1
        for turn in history.turns:
            if isinstance(turn.event, ev.Started) and (turn.event.attempt, turn.state) == (
                turn.attempt,
                State.STARTING,
            ):
                newest = -1 if turn.event.from_step is None else turn.event.from_step  # lower after damage
            for commit in (action for action in turn.actions if isinstance(action, ev.Commit)):
                assert commit.set_aside == (commit.step < newest), history.seed
                newest = max(newest, commit.step)


def test_a_checkpoint_of_all_ranks_needs_each_rank_s_part_from_that_attempt(histories):
    for history in (history for history in histories if history.spec.checkpoints.ranks == "all"):
        for turn, commit in history.actions(ev.Commit):
            parts = set()
            for earlier in history.heard(turn.attempt):
                if isinstance(earlier.event, ev.CheckpointArrived) and earlier.event.step == commit.step:
                    parts.add(earlier.event.rank)
                if earlier is turn:
                    break
            assert parts >= set(range(history.size)), history.seed


def test_budgets_are_respected(histories):
    for history in histories:
        retry, restarts, losses, fruitless, furthest = history.spec.retry, 0, 0, 0, -1
        for turn, restart in history.actions(ev.Restart):
            heard = history.heard(turn.attempt)
            began = any(isinstance(t.event, ev.Started) and t.state is State.STARTING for t in heard)
            events = [t.event for t in heard if began and t.state is not State.STARTING]
            steps = [e.step for e in events if isinstance(e, ev.Stepped) and 0 <= e.rank < history.size]
            saved = any(isinstance(a, ev.Commit) and not a.set_aside for t in heard for a in t.actions)
            progressed, furthest = saved or max(steps, default=-1) > furthest, max([furthest, *steps])
            assert restart.cause.failure.retry and 0 <= restart.delay <= 60, history.seed
            if restart.cause.failure.kind == "node_lost":
                losses += 1
            else:
                restarts, fruitless = restarts + 1, 0 if progressed else fruitless + 1
            assert restarts <= retry.max, history.seed
            assert losses <= retry.node_losses, history.seed
            assert fruitless < retry.without_progress, history.seed


def test_events_of_other_attempts_decide_nothing(histories):
    for history in histories:
        twin = Machine(history.spec)
        for turn in history.turns:
            is_foreign = getattr(turn.event, "attempt", turn.attempt) != turn.attempt
            assert turn.actions == ([] if is_foreign else twin.handle(turn.event, turn.now)), history.seed


def test_success_needs_every_rank_to_finish_and_no_failure(histories):
    for history in histories:
        [(last, finish)] = history.actions(ev.Finish)
        if finish.state == "succeeded":
            events = [turn.event for turn in history.heard(last.attempt)]
            finished = {e.rank for e in events if isinstance(e, ev.Exited) and not e.failure}
            finished |= {e.rank for e in events if isinstance(e, ev.AtBarrier) and e.is_main}
            assert finished >= set(range(history.size)), history.seed
            assert not any(isinstance(event, ev.Failed) for event in events), history.seed
            assert not history.actions(ev.AskToStop), history.seed
