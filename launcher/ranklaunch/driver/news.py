"""What the nodes say during one attempt: it is recorded, and passed to the state machine."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ranklaunch.control import events as ev
from ranklaunch.control.failures import Failure, diagnose
from ranklaunch.control.known_errors import Blame
from ranklaunch.control.losses import NonFinite
from ranklaunch.driver.agent_client import AgentClient
from ranklaunch.driver.polling import ACTOR_ADVICE
from ranklaunch.store.logs import Source
from ranklaunch.wire import events as wire
from ranklaunch.wire.events import Phase

if TYPE_CHECKING:
    from ranklaunch.driver.attempt import Attempt

_MOST_FAILED_LINES = 10
_MOST_DIAGNOSTICS = 100
_NAN_ADVICE = (
    "Check that step's data, and the learning rate. `launch resume` goes on from a checkpoint before it."
)


class NewsDesk:
    def __init__(self, attempt: Attempt, post: Callable[[ev.Event], None]) -> None:
        self._attempt, self._recorder, self._post = attempt, attempt.recorder, post
        self._watch_matched: list[bool] = []
        self._is_saved_by_us = False
        self._nan: NonFinite | None = None
        self._told: defaultdict[str, set[str]] = defaultdict(set)

    def hear(self, agent: AgentClient, news: wire.News) -> None:
        attempt, recorder, lead = self._attempt, self._recorder, agent.clock_lead
        for piece in news.output:
            recorder.add_log(Source(piece.attempt, piece.rank, piece.stream), piece.time - lead, piece.data)
        if news.output:
            self._post(ev.Printed(news.output[-1].attempt, max(piece.rank for piece in news.output)))
        for event in news.events:
            if isinstance(event, wire.Diagnostic):
                if self._is_first("diagnostic", event.text, _MOST_DIAGNOSTICS):
                    recorder.diagnose(event.text, f"the agent on {agent.host}")
            elif isinstance(event, wire.ActorLost):
                self._on_actor_lost(agent, event)
            elif event.attempt != attempt.number:
                recorder.diagnose(f"too late: {event}", f"the agent on {agent.host}")
            elif isinstance(event, wire.FoldersChanged):
                attempt.collect_folders()
            else:
                self._on_process(agent, event)
        recorder.write_metrics()
        recorder.note_usage(news.usage)

    def lost_image(self, rank: int, step: int, reason: str) -> None:
        if self._is_first("lost image"):
            self._recorder.warn(f"an image of rank {rank} at step {step} was not stored: {reason}")

    def warn_of_idle_watch(self) -> None:
        """At the attempt's end. After a failure, that is the likelier reason."""
        if self._watch_matched and not any(self._watch_matched) and not self._attempt.has_failed:
            self._recorder.warn(
                f"checkpoints.watch ({self._attempt.spec.checkpoints.watch}) matched no new file, so no "
                "checkpoint was collected. The pattern is relative to the rank's working folder."
            )

    def warn_if_not_saved(self) -> None:
        """Once the script has shown a step, or has ended well."""
        spec = self._attempt.spec
        if spec.checkpoints.every and spec.run and not self._is_saved_by_us and self._is_first("not saved"):
            self._recorder.warn(
                "checkpoints.every cannot save this script, which has not called Model.train or Model.fit. "
                "Let its loop go through job.steps, or name its own checkpoints in checkpoints.watch."
            )

    def _on_process(self, agent: AgentClient, event: wire.RankEvent) -> None:
        """Of the scheduler's events, only the first three kinds count."""
        recorder, rank = self._recorder, event.rank
        match event:
            case wire.Ended():
                self._on_ending(event, agent.clock_lead)
            case wire.Running(pid=pid, why_plain=why_plain):
                recorder.update_rank(rank, {"pid": pid})
                self._attempt.group.standbys.note_plain(why_plain)
            case wire.SupervisionFailed(text=text, may_pass=may_pass):
                message = f"supervising a process on {agent.host} failed: {text}"
                advice = f"See {recorder.writer.run.diagnostic_log}." if may_pass else ""
                blamed = None if rank == ev.SCHEDULER else rank
                failure = Failure("supervision", message, time.time(), blamed, retry=may_pass, advice=advice)
                self._attempt.fail(failure)
            case _ if rank != ev.SCHEDULER:
                self._on_rank(agent, event)

    def _on_rank(self, agent: AgentClient, event: wire.RankEvent) -> None:
        attempt, recorder, rank = self._attempt, self._recorder, event.rank
        match event:
            case wire.Metrics(points=points, epochs=epochs):
                lead = agent.clock_lead
                recorder.add_metrics(rank, [(when - lead, step, values) for when, step, values in points])
                self._mind_the_losses()
                if any(epochs):
                    recorder.update(epochs=list(epochs))
                if points[-1][1]:
                    self.warn_if_not_saved()
                for step in dict.fromkeys((points[0][1], points[-1][1])):
                    self._post(ev.Stepped(attempt.number, rank, step))
            case wire.EnteredPhase(phase=phase):
                recorder.rank_entered(rank, phase)
                self._post(event)
            case wire.AtBarrier(is_main=is_main):
                recorder.rank_entered(rank, Phase.WAITING, may_go_on=not is_main)
                self._post(event)
            case wire.Joined() | wire.MadeOptimizer() | wire.Digested():
                self._post(event)
            case wire.CheckpointStaged() | wire.ImageStaged():
                attempt.receive(agent, event)
            case wire.Debugging(text=text, waits=waits):
                recorder.rank_debugs(rank, text, waits)
                self._post(ev.InDebugger(attempt.number, rank, waits))
            case wire.SavedByUs():
                self._is_saved_by_us = True
            case wire.SaveProposed(step=step):
                attempt.order_save(step)
            case wire.ImageLost(step=step, reason=reason):
                self.lost_image(rank, step, reason)
            case wire.Imported(versions=versions):
                recorder.update(versions=recorder.status["versions"] | versions)
            case wire.Planned(total_steps=total_steps):
                recorder.update(total_steps=total_steps or None)  # 0 withdraws one that proved wrong
            case wire.Remark(text=text, is_warning=is_warning) if self._is_first("remark", text):
                (recorder.warn if is_warning else recorder.tell)(text)
            case wire.LeftBehind(commands=commands) if self._is_first("left behind"):
                recorder.warn(
                    f"rank {rank}'s command ended while `{'`, `'.join(commands)}` still ran, so that was "
                    "killed. If it is the training, take the & off its line, or end the script with `wait`."
                )
            case wire.LineFailed(subject=line, code=code) if self._is_first("line", line, _MOST_FAILED_LINES):
                recorder.warn(
                    f"in the `run` of rank {rank}, {line} failed with exit code {code}, and the rest went on"
                )
            case wire.WatchEnded(matched=matched):
                self._watch_matched.append(matched)
            case wire.StorageFailed(doing=doing, problem=problem):
                attempt.fail_with(problem.error(f"on {agent.host}, {doing}: "))

    def _mind_the_losses(self) -> None:
        nans = self._recorder.nans
        self._attempt.prune_if_due()
        if nans.is_alarmed and (nan := nans.since) and nan is not self._nan:
            self._nan, message = nan, f"{nan['name']} is not finite at step {nan['step']}"
            failure = Failure("nan", message, -math.inf, nan["rank"], advice=_NAN_ADVICE, step=nan["step"])
            self._attempt.fail(failure)

    def _on_actor_lost(self, agent: AgentClient, lost: wire.ActorLost) -> None:
        agent.has_all_actors = False
        rank = agent.ranks[lost.local_rank] if agent.ranks else None
        message = f"its supervising actor on {agent.host} {'fell silent' if lost.fell_silent else 'died'}"
        self._attempt.fail(
            Failure("actor_lost", message, time.time(), rank, 1, Blame.LOST, advice=ACTOR_ADVICE)
        )

    def _on_ending(self, ended: wire.Ended, clock_lead: float) -> None:
        attempt, rank, failure = self._attempt, ended.rank, None
        if ended.awaited_standby:
            attempt.group.standbys.give_up()
        if ended.code and not ended.killed:
            attempt.has_failed = True
            # Masked first, since a headline could cut a secret in two.
            error = self._recorder.secrets.hide(ended.error)
            ended = replace(ended, error=error, time=ended.time - clock_lead)
            blamed = None if rank == ev.SCHEDULER else rank
            failure = diagnose(blamed, ended, isinstance(attempt.spec.run, str))
            self._recorder.nans.hear_error(failure.message)
            self._mind_the_losses()
        if ended.lingers:
            if failure and rank != ev.SCHEDULER:
                attempt.fail(failure)
        elif ended.killed:
            self._recorder.rank_entered(rank, Phase.KILLED)
        else:
            self._recorder.rank_entered(rank, Phase.FAILED if failure else Phase.EXITED)
            self._post(ev.Exited(attempt.number, rank, failure))

    def _is_first(self, topic: str, text: str = "", most: float = math.inf) -> bool:
        """Every rank may say the same."""
        told = self._told[topic]
        if is_first := text not in told and len(told) < most:
            told.add(text)
        return is_first
