"""The life of a run: attempts, their ends, and the one final outcome."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import Enum, auto

from ranklaunch.control import events as ev
from ranklaunch.control.attempt_state import AttemptState
from ranklaunch.control.bad_nodes import Judgement, NodeJudge
from ranklaunch.control.failures import Cause, Failure, root_cause
from ranklaunch.control.hangs import EXIT_SECONDS, HangWatch
from ranklaunch.control.known_errors import Blame
from ranklaunch.control.replicas import ReplicaCheck
from ranklaunch.control.retry import RetryBudget, with_rules
from ranklaunch.frameworks import framework_of
from ranklaunch.spec.model import JobSpec, Timeouts
from ranklaunch.text import rank_ranges
from ranklaunch.wire.events import Phase

GRACE_SECONDS = Timeouts().failure  # for the other ranks to fail by themselves, and say why
_LAST_WORDS_SECONDS = 0.1  # once all have failed, for the tracebacks that they are printing
STACKS_SECONDS = 8.0
TIME_LIMIT_CODE = 124  # as `timeout` has it
_RANKS_CHECKED_A_SECOND = 4000  # against the time limits; so a large gang is checked less often
_ANSWERS_TO_SIGTERM = ("signal", "exit", "exception")
_DRIVER_LOST = Failure(
    "driver_lost",
    "the driver was killed, or its node was lost",
    -math.inf,
    advice="Look for a lack of memory on its node. `launch resume` goes on from the last checkpoint.",
)
Actions = Iterator[ev.Action]


class State(Enum):
    STARTING = auto()  # gathering nodes and handing back a checkpoint
    RUNNING = auto()
    STOPPING = auto()  # the ranks were asked to leave
    INSPECTING = auto()  # it hangs, and stacks are being taken
    FAILING = auto()  # a rank failed, and the others have their grace
    ENDING = auto()  # killing what is left, and collecting what was written
    WAITING = auto()  # backing off before the next attempt
    FINISHED = auto()


class Machine:
    def __init__(
        self,
        spec: JobSpec,
        attempts_before: int = 0,
        furthest_step: int = -1,
        seconds_before: float = 0,
        lost_drivers_restarts: Mapping[str, int] | None = None,
    ) -> None:
        self.state = State.WAITING
        self.committed_step: int | None = None
        self._spec = spec
        self._budget = RetryBudget(spec, lost_drivers_restarts or {})
        self._follows_a_lost_driver = lost_drivers_restarts is not None
        self._judge = NodeJudge()
        self._attempt = AttemptState(attempts_before)
        self._furthest_step = furthest_step
        self.deadline = -math.inf  # the first tick starts the first attempt
        self._stop_code: int | None = None
        self._seconds_left = (spec.timeouts.total or math.inf) - seconds_before
        self._began: float | None = None

    @property
    def attempt(self) -> int:
        return self._attempt.number

    def begin_timing(self) -> None:
        """The time so far does not count towards `timeouts.total`."""
        self._began = None

    def handle(self, event: ev.Event, now: float) -> list[ev.Action]:
        if self.state is State.FINISHED:
            return []
        if isinstance(event, ev.Tick):
            return list(self._tick(now))
        if isinstance(event, ev.StopRequested):
            return list(self._stop(event, now))
        if event.attempt != self.attempt or self.state is State.WAITING:
            return []
        if isinstance(event, ev.RankEvent):
            return list(self._from_rank(event, now))
        return list(self._from_driver(event, now))

    def _tick(self, now: float) -> Actions:
        attempt = self._attempt
        self._began = now if self._began is None else self._began
        if self._stop_code is None and now - self._began >= self._seconds_left:
            yield ev.Tell("the run has reached timeouts.total")
            yield from self._stop(ev.StopRequested(TIME_LIMIT_CODE), now)
        elif self.state is State.RUNNING and attempt.hangs:
            if now < attempt.next_check:
                return
            attempt.next_check = now + attempt.world_size / _RANKS_CHECKED_A_SECOND
            if overdue := attempt.hangs.overdue(now):
                yield from self._inspect(overdue, now)
            elif (slow := attempt.hangs.slow_to_exit(now)) and len(
                {*slow, *attempt.exited}
            ) == attempt.world_size:
                attempt.finished.update(slow)
                yield ev.Tell(
                    f"rank {rank_ranges(slow)} finished but did not exit in {EXIT_SECONDS:g} s", True
                )
                yield from self._end_attempt()
        elif now < self.deadline:
            return
        elif self._follows_a_lost_driver:
            self._follows_a_lost_driver, attempt.got_further = False, True
            yield from self._after_failure(Cause(_DRIVER_LOST), "unchecked", now)
        elif self.state is State.WAITING:
            self._attempt = AttemptState(attempt.number + 1)
            self._enter(State.STARTING)
            yield ev.StartAttempt(self.attempt)
        elif self.state is State.INSPECTING:
            yield from self._declare_hang(ev.StacksTaken(attempt.number, {}, ()), now)
        elif self.state is State.FAILING and not self._stop_code and (waiting := attempt.waiting_in_vain()):
            yield from self._inspect(waiting, now)
        else:
            if self.state is State.STOPPING and not attempt.failures:
                left = rank_ranges(set(range(attempt.world_size)) - attempt.exited)
                yield ev.Tell(f"killing rank {left}: still running at timeouts.stop", warning=True)
            yield from self._end_attempt()

    def _stop(self, event: ev.StopRequested, now: float) -> Actions:
        self._stop_code = self._stop_code or event.exit_code
        if event.at_once or self.state is State.WAITING:
            yield from self._finish(ev.Finish("stopped", self._stop_code))
        elif self.state in (State.STARTING, State.INSPECTING):
            yield from self._end_attempt()
        elif self.state is State.FAILING:
            self.deadline = min(self.deadline, now + self._spec.timeouts.stop)
        elif self.state is State.RUNNING:
            yield from self._ask_to_stop(now)

    def _ask_to_stop(self, now: float) -> Actions:
        self._attempt.asked_to_stop = True
        self._enter(State.STOPPING, until=now + self._spec.timeouts.stop)
        yield ev.AskToStop()

    def _from_driver(self, event: ev.AttemptEvent, now: float) -> Actions:
        attempt = self._attempt
        if isinstance(event, ev.Started) and self.state is State.STARTING:
            attempt.world_size, attempt.from_step = event.world_size, event.from_step
            attempt.nodes = event.nodes
            self.committed_step = event.from_step  # lower than before only if the newest was damaged
            is_recipe = self._spec.recipe is not None
            expects_steps = is_recipe or self._spec.timeouts.step != "auto"
            attempt.hangs = HangWatch(self._spec.timeouts, event.world_size, is_recipe, expects_steps, now)
            attempt.replicas = ReplicaCheck(event.world_size)
            self._enter(State.RUNNING)
        elif isinstance(event, ev.Failed):
            yield from self._fail(event.failure, now)
        elif isinstance(event, ev.NodesAreBack):
            attempt.can_grow = True
            yield ev.Tell("a node is back, and the job will take it in at its next checkpoint")
        elif isinstance(event, ev.StopAgreed):
            attempt.stop_agreed = True
        elif isinstance(event, ev.CutShort):
            attempt.asked_to_stop = attempt.stop_agreed = True
        elif isinstance(event, ev.StacksTaken) and self.state is State.INSPECTING:
            yield from self._declare_hang(event, now)
        elif isinstance(event, ev.Settled) and self.state is State.ENDING:
            yield from self._conclude(now)

    def _from_rank(self, event: ev.RankEvent, now: float) -> Actions:
        attempt, rank, hangs = self._attempt, event.rank, self._attempt.hangs
        is_at_work = rank not in attempt.left
        if rank == ev.SCHEDULER:
            # Once every rank has done its work, the scheduler no longer matters.
            if isinstance(event, ev.Exited) and event.failure and not self._all_finished():
                yield from self._fail(event.failure, now)
        elif hangs is None or not 0 <= rank < attempt.world_size:
            return
        elif isinstance(event, ev.Stepped):
            hangs.stepped(rank, event.step, now)
            yield from self._stepped(event.step)
        elif isinstance(event, ev.EnteredPhase) and is_at_work:
            hangs.entered(rank, event.phase, now)
        elif isinstance(event, ev.InDebugger):
            hangs.in_debugger(rank, event.waits, now)
        elif isinstance(event, ev.Printed):
            hangs.printed(now)
        elif isinstance(event, ev.Joined):
            attempt.replicas.joined.add(rank)
        elif isinstance(event, ev.MadeOptimizer):
            attempt.replicas.training.add(rank)
        elif isinstance(event, ev.Digested) and self._spec.check_replicas:
            attempt.replicas.digests[rank] = event.basis, event.digest
        elif isinstance(event, ev.CheckpointArrived):
            yield from self._part_arrived(rank, event.step, event.is_part)
            if attempt.can_grow and self.committed_step == event.step and self.state is State.RUNNING:
                yield from () if attempt.at_barrier or attempt.left else self._ask_to_stop(now)
        elif isinstance(event, ev.AtBarrier) and not is_at_work and rank not in attempt.exited:
            yield ev.ReleaseBarrier((rank,))  # its peers will not come a second time
        elif isinstance(event, ev.AtBarrier) and is_at_work:
            attempt.at_barrier[rank] = event.is_main
            hangs.entered(rank, Phase.WAITING, now)
            yield from self._let_ranks_leave(hangs, now)
        elif isinstance(event, ev.Exited) and rank not in attempt.exited:
            attempt.exited.add(rank)
            attempt.left.add(rank)
            attempt.at_barrier.pop(rank, None)
            hangs.in_debugger(rank, False, now)
            hangs.entered(rank, Phase.DONE, now)
            if event.failure:
                yield from self._fail(event.failure, now)
            else:
                attempt.finished.add(rank)
            yield from self._let_ranks_leave(hangs, now)

    def _stepped(self, step: int) -> Actions:
        attempt = self._attempt
        if not attempt.stepped and attempt.from_step and step < attempt.from_step:
            yield ev.Tell(
                f"the script was handed the checkpoint of step {attempt.from_step}, but its steps start "
                f"again at {step}. Check that resume_args passes it, that the script loads it (for Hugging "
                "Face: trainer.train(resume_from_checkpoint=...)), and that it counts on from there. Until "
                "it passes that step, its new saves do not replace the later ones.",
                warning=True,
            )
        attempt.stepped = True
        if step > self._furthest_step:
            self._furthest_step, attempt.got_further = step, True
        yield from self._warn_if_alone()

    def _part_arrived(self, rank: int, step: int, is_part: bool) -> Actions:
        attempt = self._attempt
        needed = attempt.world_size if is_part or self._spec.checkpoints.ranks == "all" else 1
        if not attempt.parts.completes(rank, step, needed):
            if "parts" not in attempt.told:
                yield from self._warn_of_parts(attempt.parts.left_behind(needed))
            return
        newest = self.committed_step
        if newest is not None and step < newest:
            text = (
                f"the checkpoint of step {step} is behind that of step {newest}, so no restart will use it. "
                "It is kept in checkpoints/set-aside."
            )
            yield from self._tell_once("behind", text)
            yield ev.Commit(step, set_aside=True)
        else:
            attempt.got_further = attempt.got_further or step != newest
            self.committed_step = step
            yield ev.Commit(step)

    def _let_ranks_leave(self, hangs: HangWatch, now: float) -> Actions:
        attempt = self._attempt
        if self.state not in (State.RUNNING, State.STOPPING, State.FAILING, State.INSPECTING):
            return
        if len(attempt.exited) == attempt.world_size:
            yield from self._end_attempt()
        elif attempt.at_barrier and len(attempt.at_barrier) + len(attempt.left) == attempt.world_size:
            for rank, is_main in attempt.at_barrier.items():
                hangs.entered(rank, Phase.EXITING if is_main else Phase.DONE, now)
            attempt.left.update(rank for rank, is_main in attempt.at_barrier.items() if is_main)
            attempt.released = True
            yield ev.ReleaseBarrier(tuple(attempt.at_barrier))
            attempt.at_barrier = {}

    def _all_finished(self) -> bool:
        attempt = self._attempt
        return attempt.released or 0 < attempt.world_size == len(attempt.finished)

    def _fail(self, failure: Failure, now: float) -> Actions:
        attempt = self._attempt
        if attempt.was_terminated and failure.kind in _ANSWERS_TO_SIGTERM:
            return  # a script that was sent SIGTERM may leave in any way
        if failure.kind == "nan":  # a slower node may tell of an earlier step
            attempt.failures = [other for other in attempt.failures if other.kind != "nan"]
        attempt.failures.append(failure)
        grace = GRACE_SECONDS if failure.kind == "nan" else self._spec.timeouts.failure
        if self.state is State.STARTING:
            yield from self._end_attempt()
        elif self.state is State.RUNNING or (
            self.state is State.INSPECTING and failure.blame is not Blame.VICTIM
        ):
            self._enter(State.FAILING, until=now + grace)
        elif self.state is State.STOPPING:
            self.deadline = min(self.deadline, now + grace)
        is_known = failure.blame is not Blame.LOST and len(attempt.failures) >= attempt.world_size > 1
        is_usual = grace <= GRACE_SECONDS  # a longer one is for ranks that save as they leave
        if is_known and is_usual and self.state is State.FAILING and attempt.have_all_spoken():
            self.deadline = min(self.deadline, now + _LAST_WORDS_SECONDS)

    def _inspect(self, overdue: str, now: float) -> Actions:
        self._attempt.overdue = overdue
        self._enter(State.INSPECTING, until=now + STACKS_SECONDS)
        yield ev.TakeStacks()

    def _declare_hang(self, stacks: ev.StacksTaken, now: float) -> Actions:
        attempt = self._attempt
        assert attempt.hangs is not None
        rank, evidence = attempt.hangs.odd_one_out(stacks.frames, stacks.suspended, attempt.victims)
        frames = stacks.frames.get(rank or 0, ())
        failure = Failure(
            kind="hang",
            message=f"hang: {attempt.overdue}; {evidence}",
            time=now,
            rank=rank,
            advice="Every rank's stack and last step are under stacks/ in the run folder. "
            "If it was only slow, raise the limit.",
            traceback="".join(f"{frame}\n" for frame in reversed(frames)),
        )
        attempt.failures.append(failure)
        yield from self._end_attempt()

    def _end_attempt(self) -> Actions:
        self._enter(State.ENDING)
        yield ev.EndAttempt()

    def _conclude(self, now: float) -> Actions:
        attempt = self._attempt
        yield from self._warn_if_alone()
        # A failure may cut the last save short, but not several while none was ever whole.
        incomplete = attempt.parts.incomplete()
        if not attempt.failures or (attempt.parts.last_whole_step is None and len(incomplete) > 1):
            attempt.told.discard("parts")
            yield from self._warn_of_parts(incomplete)
        replicas = attempt.replicas.verdict()
        if replicas == "diverged" and (attempt.failures or attempt.was_terminated):
            replicas = "unchecked"  # ranks that were cut short may have ended at different steps
        elif replicas == "diverged":
            yield from self._diverged(now)
        cause = root_cause(attempt.failures) if attempt.failures else None
        ran_to_its_end = 0 < attempt.world_size == len(attempt.finished) and not attempt.asked_to_stop
        if cause is None and attempt.can_grow and attempt.asked_to_stop and self._stop_code is None:
            self._enter(State.WAITING, until=now)
            yield ev.Grow()
        elif cause is None and (ran_to_its_end or self._stop_code is None):
            yield from self._finish(ev.Finish("succeeded", 0, replicas=replicas))
        elif cause is None:
            yield from self._finish(ev.Finish("stopped", self._stop_code or 1, replicas=replicas))
        else:
            yield from self._after_failure(cause, replicas, now)

    def _after_failure(self, cause: Cause, replicas: str, now: float) -> Actions:
        attempt = self._attempt
        cause = replace(cause, failure=with_rules(self._spec.retry.rules, cause.failure))
        if (judgement := self._judge.judge(cause, attempt.nodes, attempt.got_further)) != Judgement():
            yield ev.Judge(judgement)
        decision = self._budget.decide(cause.failure, attempt.stepped, attempt.got_further)
        full = next((f for f in attempt.failures if f.kind == "disk_full" and f.rank is None), None)
        if full and not isinstance(decision, str):
            decision = full.message  # not the cause, but another attempt could store nothing
        if self._stop_code and (attempt.asked_to_stop or not isinstance(decision, str)):
            yield ev.Tell(f"a failure came in the way of the stop: {cause.failure.message}", warning=True)
            yield from self._finish(ev.Finish("stopped", self._stop_code, replicas=replicas))
        elif isinstance(decision, str):
            cause = replace(cause, verdict=decision)
            yield from self._finish(ev.Finish("failed", cause.failure.exit_code, cause, replicas))
        else:
            if judgement.reason and self._spec.resources.spare_nodes:
                decision = 0.0  # waiting is for faults that may pass
            self._enter(State.WAITING, until=now + decision)
            yield ev.Restart(cause, decision)

    def _diverged(self, now: float) -> Actions:
        groups = " | ".join(map(rank_ranges, self._attempt.replicas.groups()))
        message = f"the replicas DIVERGED: the ranks ended with different weights (equal within: {groups})"
        advice = "Check that gradients are reduced over the ranks and that all start from the same weights."
        if self._spec.recipe:
            self._attempt.failures.append(Failure("diverged", message, now, retry=False, advice=advice))
        else:
            yield ev.Tell(f"{message}. {advice}", warning=True)

    def _warn_of_parts(self, steps: list[int]) -> Actions:
        if steps and self._spec.checkpoints.ranks == "all":
            yield from self._tell_once(
                "parts",
                f"checkpoints.ranks is all, but not every rank saved step {rank_ranges(steps[-10:])}: not "
                "kept. All must save at the same steps; with checkpoints.watch, put the step in the names.",
            )

    def _warn_if_alone(self) -> Actions:
        if self._attempt.replicas.each_trains_alone():
            yield from self._tell_once(
                "alone",
                f"no rank called {framework_of(self._spec).join_call}, so every rank believes that it "
                "is rank 0 and trains alone. Turn on the script's distributed option.",
            )

    def _tell_once(self, topic: str, warning: str) -> Actions:
        if topic not in self._attempt.told:
            self._attempt.told.add(topic)
            yield ev.Tell(warning, warning=True)

    def _finish(self, finish: ev.Finish) -> Actions:
        self._enter(State.FINISHED)
        if finish.state == "stopped" and finish.exit_code == TIME_LIMIT_CODE:
            advice = "To go on, use `launch resume` with a longer one: --set timeouts.total=…"
            failure = Failure("time_limit", "the run has reached timeouts.total", math.inf, advice=advice)
            finish = replace(finish, cause=Cause(failure))
        yield finish

    def _enter(self, state: State, until: float = math.inf) -> None:
        self.state, self.deadline = state, until
