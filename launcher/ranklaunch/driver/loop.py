"""The one loop: events go into the state machine, and its actions are carried out."""

import asyncio
import contextlib
import math
import os
import re
import signal
import time
import traceback
from collections import deque
from collections.abc import Coroutine
from typing import Any, cast

from ranklaunch.cluster.interface import Cluster, Target
from ranklaunch.cluster.ray_cluster import RayCluster
from ranklaunch.control import events as ev
from ranklaunch.control.failures import Cause, Failure
from ranklaunch.control.goodput import seconds_spent
from ranklaunch.control.machine import Machine, State
from ranklaunch.driver import diagnostics
from ranklaunch.driver.attempt import Attempt
from ranklaunch.driver.mirroring import Mirroring
from ranklaunch.driver.notifying import Notifier
from ranklaunch.driver.polling import LEASE, Listener, bridge_stalls
from ranklaunch.driver.recorder import Recorder
from ranklaunch.driver.replacing import Replacer
from ranklaunch.driver.turns import until_its_turn
from ranklaunch.driver.worker_group import WorkerGroup
from ranklaunch.spec.command import for_run
from ranklaunch.spec.model import Device, JobSpec
from ranklaunch.store.writer import RunWriter

_TICK_SECONDS = 0.1
_RUNNING_TICK_SECONDS = 0.4  # each tick takes CPU from training
_SOON_SECONDS = 1.5  # such a deadline holds up a restart, so it gets a tick of its own
_STOPPED, _INTERRUPTED = 128 + signal.SIGTERM, 128 + signal.SIGINT


def drive(spec: JobSpec, writer: RunWriter, target: Target, takes_over: bool = False) -> dict[str, Any]:
    """Run the job to its end, and return its last status. This takes over the process's signals."""
    return asyncio.run(Driver(spec, writer, RayCluster(target), takes_over).run())


class Driver:
    def __init__(self, spec: JobSpec, writer: RunWriter, cluster: Cluster, takes_over: bool = False) -> None:
        """With `takes_over`, it goes on for a driver that was lost, and within that one's budget."""
        spec = for_run(spec, writer.run.record()["id"])
        self._spec, self._cluster = spec, cluster
        self._waits_its_turn = bool(spec.after or spec.queue)
        self._recorder = Recorder(
            spec, writer, lambda failure: self._post(ev.Failed(self._machine.attempt, failure)), takes_over
        )
        status = self._recorder.status
        self._machine = Machine(
            spec,
            status["attempts"],
            status["furthest_step"],
            seconds_spent(status["goodput"]),
            status["restarts"] if takes_over else None,
        )
        listener = Listener(
            spawn=self._spawn,
            tell=self._recorder.tell,
            warn=self._recorder.warn,
            diagnose=self._recorder.diagnose,
            news=lambda agent, news: self._attempt.news.hear(agent, news),
            lost=lambda agent, failure: self._attempt.fail(failure),
            environment=self._recorder.secrets.add_from,
        )
        cluster.on_logs = lambda host, text: self._recorder.diagnose(text, f"Ray on {host}")
        cluster.on_fault = lambda error: self._attempt.fail_with(error)
        self._group = WorkerGroup(spec, cluster, listener)
        if takes_over:
            self._group.take_over(cast("Device | None", status["device"]))
        self._replacer = Replacer(self._group, self._recorder)
        self._attempt = Attempt(status["attempts"], self._group, self._recorder, self._post)  # the one before
        self._events: deque[ev.Event] = deque()
        self._tasks: set[asyncio.Future[None]] = set()
        self._outcome: asyncio.Future[ev.Finish]
        self._was_asked_to_stop = False
        self._leave_at = math.inf  # even if the mirror is not complete
        env = cluster.users_environment | spec.env
        self._mirroring = Mirroring(spec.storage, env, self._recorder) if spec.storage else None
        self._notifier = Notifier(spec, env, self._recorder)

    async def run(self) -> dict[str, Any]:
        loop = asyncio.get_running_loop()
        self._outcome = loop.create_future()
        loop.add_signal_handler(signal.SIGINT, self._stop, _INTERRUPTED)
        loop.add_signal_handler(signal.SIGTERM, self._stop, _STOPPED)
        loop.add_signal_handler(signal.SIGHUP, lambda: None)  # a closed terminal leaves the job running
        loop.add_signal_handler(signal.SIGUSR1, self._preempt)  # Slurm's warning
        self._recorder.update(preempted=False, mirror=None)
        versions = self._recorder.status["versions"]
        self._recorder.diagnose(f"pid {os.getpid()} begins, with {versions}; {self._cluster.target.opening}")
        if self._waits_its_turn:
            self._spawn(self._take_its_turn())
        else:
            self._group.standbys.start_early(self._cluster)
        self._spawn(self._keep_time())
        if self._mirroring:
            self._spawn(self._mirroring.keep_up())
        self._spawn(bridge_stalls(self._renew_leases))
        finish = await self._outcome
        patience = self._spec.timeouts.stop if self._was_asked_to_stop else self._spec.timeouts.storage
        await self._store_the_last_save(patience)
        for task in list(self._tasks):
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._group.standbys.close()
        for tidy_up in (self._group.release, self._cluster.close):
            try:
                await tidy_up()
            except Exception as error:  # Ray itself may be gone; the outcome must still be written
                self._recorder.warn(f"tidying up failed: {error!r}")
                self._recorder.diagnose(traceback.format_exc())
        is_mirrored = await self._complete_mirror(patience)
        # So late that a run that shows as ended has left nothing behind.
        status = self._recorder.finish(finish)
        self._notifier.tell(finish.state, status["cause"])
        if is_mirrored:
            await self._complete_mirror(patience)
        while self._notifier.is_busy and time.monotonic() < self._leave_at:
            await asyncio.sleep(_TICK_SECONDS)
        return dict(status)

    async def _take_its_turn(self) -> None:
        earlier = await until_its_turn(self._spec, self._recorder.writer.run, self._recorder.tell)
        if isinstance(earlier, Failure):
            return self._carry_out(ev.Finish("failed", 1, Cause(earlier)))
        self._group.earlier, self._waits_its_turn = earlier, False

    async def _store_the_last_save(self, patience: float) -> None:
        if self._group.has_saves and self._group.is_ready and self._leave_at > time.monotonic():
            storing, deadline = self._spawn(self._attempt.store_the_last_save()), time.monotonic() + patience
            while not storing.done() and time.monotonic() < min(deadline, self._leave_at):
                await asyncio.wait([storing], timeout=_TICK_SECONDS)

    async def _complete_mirror(self, patience: float) -> bool:
        if self._mirroring is None:
            return False
        catching_up = asyncio.ensure_future(self._mirroring.catch_up(patience))
        while not catching_up.done() and time.monotonic() < self._leave_at:
            await asyncio.wait([catching_up], timeout=_TICK_SECONDS)
            with contextlib.suppress(OSError):
                if any(request.startswith("stop") for request in self._recorder.writer.take_requests()):
                    self._stop(_STOPPED)
            if self._recorder.status["ended"] is None:
                self._recorder.flush()
        if not catching_up.done():
            self._recorder.warn(f"stopping without completing the mirror {self._mirroring.url}")
        return not catching_up.cancel() and catching_up.result()

    def _renew_leases(self) -> None:
        self._cluster.renew_leases()
        for agent in (*self._group.agents, *self._group.spares):
            if not agent.is_local and not agent.is_lost:
                agent.actors.send(LEASE)

    def _preempt(self) -> None:
        self._recorder.update(preempted=True)
        self._stop(_STOPPED)

    async def _keep_time(self) -> None:
        awake = time.monotonic()
        while True:
            # After a stall of our own, the ranks' news must come in before any limit is judged.
            if time.monotonic() - awake > 5:
                await asyncio.sleep(2)
            may_wait_for_cards = self._spec.queue and self._recorder.status["state"] == "pending"
            if self._waits_its_turn or may_wait_for_cards:
                self._recorder.begin_timing()
                self._machine.begin_timing()
            if not self._waits_its_turn:
                self._post(ev.Tick())
            with contextlib.suppress(OSError):
                for request, text in self._recorder.writer.take_requests().items():
                    self._serve(request, text)
            self._recorder.update(spare_nodes=[agent.host for agent in self._group.ready_spares])
            self._recorder.flush()
            awake = time.monotonic()
            is_running = self._machine.state is State.RUNNING and not self._recorder.status["debugging"]
            await asyncio.sleep(_RUNNING_TICK_SECONDS if is_running else _TICK_SECONDS)

    def _serve(self, request: str, text: str) -> None:
        async def take_stacks() -> None:
            await self._attempt.take_stacks(request)

        rank = re.match(r"debug-([0-9]{1,9})-", request)
        if request.startswith("stop"):
            self._stop(_STOPPED)
        elif request.startswith("stacks"):
            self._spawn(take_stacks())
        elif rank and int(rank[1]) in self._recorder.status["debugging"]:
            self._spawn(self._attempt.pass_to_debugger(int(rank[1]), text))

    def _stop(self, exit_code: int) -> None:
        at_once = self._was_asked_to_stop and exit_code == _INTERRUPTED
        if exit_code == _INTERRUPTED and not at_once:
            self._recorder.tell("press Ctrl-C again to end at once")
        self._was_asked_to_stop = True
        if at_once or self._outcome.done():
            grace = 0 if at_once else self._spec.timeouts.stop
            self._leave_at = min(self._leave_at, time.monotonic() + grace)
        if self._machine.state is not State.WAITING:
            self._attempt.hurry()
        self._post(ev.StopRequested(exit_code, at_once))

    def _post(self, event: ev.Event) -> None:
        self._events.append(event)
        if len(self._events) > 1:
            return  # an action posted it, and the loop below is already at work
        while self._events:
            try:
                if line := diagnostics.of_event(self._events[0]):
                    self._recorder.diagnose(line)
                deadline = self._machine.deadline
                for action in self._machine.handle(self._events[0], time.monotonic()):
                    self._carry_out(action)
                if deadline != self._machine.deadline < time.monotonic() + _SOON_SECONDS:
                    asyncio.get_running_loop().call_at(self._machine.deadline, self._post, ev.Tick())
            finally:
                self._events.popleft()

    def _carry_out(self, action: ev.Action) -> None:
        self._recorder.diagnose(diagnostics.of_action(action))
        match action:
            case ev.StartAttempt(number):
                self._recorder.attempt_ordered(number)
                self._attempt = Attempt(number, self._group, self._recorder, self._post)
                self._attempt.start(self._replacer)
            case ev.ReleaseBarrier(ranks):
                self._spawn(self._attempt.release_barrier(ranks))
            case ev.AskToStop():
                self._spawn(self._attempt.ask_to_stop())
            case ev.TakeStacks():
                self._spawn(self._inspect_hang())
            case ev.Commit():
                self._attempt.commit(action)
            case ev.EndAttempt():
                self._recorder.attempt_ending()
                self._spawn(self._attempt.end())
            case ev.Tell(text, warning):
                (self._recorder.warn if warning else self._recorder.tell)(text)
            case ev.Judge(judgement):
                self._replacer.hear(judgement)
            case ev.Grow():
                self._recorder.growing()
                self._group.dissolve()
            case ev.Restart():
                self._notifier.tell("restart", self._recorder.restarting(action))
            case ev.Finish() if not self._outcome.done():
                self._outcome.set_result(action)

    async def _inspect_hang(self) -> None:
        self._post(await self._attempt.take_stacks(f"attempt-{self._attempt.number}-hang"))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Future[None]:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: asyncio.Future[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            trace = "".join(traceback.format_exception(error))
            self._recorder.diagnose(trace)
            advice = (
                f"This is a fault in ranklaunch or Ray; see {self._recorder.writer.run.diagnostic_log}. "
                "`launch resume` goes on from the last checkpoint."
            )
            failure = Failure(
                "internal", f"the driver failed: {error!r}", time.time(), traceback=trace, advice=advice
            )
            self._carry_out(ev.Finish("failed", 1, Cause(failure)))
