"""What the nodes say during one attempt: it is recorded, and passed to the state machine."""

from __future__ import annotations

import errno
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ranklaunch.cluster.hosts import RayLost
from ranklaunch.cluster.member import Member, NodeDiskFull
from ranklaunch.control import events as ev
from ranklaunch.control.failures import Failure, diagnose
from ranklaunch.control.known_errors import DISK_ADVICE, Blame
from ranklaunch.driver.recorder import Recorder
from ranklaunch.driver.site import Site
from ranklaunch.errors import LaunchError
from ranklaunch.spec.model import JobSpec
from ranklaunch.store.logs import Source

_MOST_FAILED_LINES = 10
_MOST_DIAGNOSTICS = 100


class News:
    def __init__(
        self,
        attempt: int,
        spec: JobSpec,
        site: Site,
        recorder: Recorder,
        post: Callable[[ev.Event], None],
        receive: Callable[[Member, dict[str, Any]], None],
    ) -> None:
        """`receive` is given each checkpoint and image that a rank offers."""
        self._attempt, self._spec, self._site, self._recorder = attempt, spec, site, recorder
        self._post, self._receive = post, receive
        self._has_failed = False
        self._watch_matched: list[bool] = []
        self._told: defaultdict[str, set[str]] = defaultdict(set)

    def on_event(self, member: Member, event: dict[str, Any]) -> None:
        kind, rank, recorder = event["kind"], event["rank"], self._recorder
        if kind in ("exit", "error"):
            self._on_ending(member, event)
        elif kind == "unsupervised":
            message = f"supervising a process on {member.host} failed: {event['text']}"
            advice = f"See {recorder.writer.run.diagnostic_log}." if event["may_pass"] else ""
            blamed = None if rank == ev.SCHEDULER else rank
            self.fail(
                Failure("supervision", message, time.time(), blamed, retry=event["may_pass"], advice=advice)
            )
        elif kind == "diagnostic":
            if self._is_first(kind, event["text"], _MOST_DIAGNOSTICS):
                recorder.diagnose(event["text"], f"rank {rank} on {member.host}")
        elif kind == "pid":
            recorder.update_rank(rank, pid=event["pid"])
            self._site.standbys.note_plain(event["why_plain"])
        elif rank == ev.SCHEDULER:
            return
        elif kind == "metrics":
            points = [(self._own_time(member, when), step, values) for when, step, values in event["points"]]
            recorder.add_metrics(self._attempt, rank, points)
            if any(event.get("epochs", ())):
                recorder.update(epochs=list(event["epochs"]))
            for step in dict.fromkeys((points[0][1], points[-1][1])):
                self._post(ev.Stepped(self._attempt, rank, step))
        elif kind == "phase":
            recorder.rank_entered(rank, event["phase"])
            self._post(ev.EnteredPhase(self._attempt, rank, event["phase"]))
        elif kind == "barrier":
            recorder.rank_entered(rank, "waiting", may_go_on=not event["is_main"])
            self._post(ev.AtBarrier(self._attempt, rank, event["is_main"]))
        elif kind in ("checkpoint", "image"):
            self._receive(member, event)
        elif kind == "lost_image":
            self.lost_image(rank, event["step"], event["text"])
        elif kind == "digest":
            self._post(ev.Digested(self._attempt, rank, event["digest"], event["basis"]))
        elif kind in ("joined", "optimizer"):
            self._post((ev.Joined if kind == "joined" else ev.MadeOptimizer)(self._attempt, rank))
        elif kind == "framework":
            recorder.update(versions=recorder.status["versions"] | event["versions"])
        elif kind == "total_steps":
            recorder.update(total_steps=event["steps"])
        elif kind == "note" and self._is_first(kind, event["text"]):
            recorder.tell(event["text"])
        elif kind == "left_behind" and self._is_first(kind):
            recorder.warn(
                f"rank {rank}'s command ended while `{'`, `'.join(event['commands'])}` still ran, so that "
                "was killed. If it is the training, take the & off its line, or end the script with `wait`."
            )
        elif kind == "failed_line" and self._is_first(kind, event["subject"], _MOST_FAILED_LINES):
            recorder.warn(
                f"in the `run` of rank {rank}, {event['subject']} failed with exit code {event['code']}, "
                "and the rest went on"
            )
        elif kind == "watched":
            self._watch_matched.append(event["matched"])
        elif kind == "trouble":
            error = NodeDiskFull if event["errno"] in (errno.ENOSPC, errno.EDQUOT) else LaunchError
            self.fail(
                failure_of(error(f"on {member.offer.host}, {event['doing']}: {event['text']}"), "storage")
            )

    def on_log(self, member: Member, chunk: tuple[Any, ...]) -> None:
        attempt, rank, stream, when, data = chunk
        self._recorder.add_log(Source(attempt, rank, stream), self._own_time(member, when), data)
        self._post(ev.Printed(attempt, rank))

    def fail(self, failure: Failure) -> None:
        self._has_failed = True
        self._post(ev.Failed(self._attempt, failure))

    def lost_image(self, rank: int, step: int, reason: str) -> None:
        if self._is_first("lost image"):
            self._recorder.warn(f"an image of rank {rank} at step {step} was not stored: {reason}")

    def warn_of_idle_watch(self) -> None:
        """At the attempt's end. After a failure, that is the likelier reason."""
        if self._watch_matched and not any(self._watch_matched) and not self._has_failed:
            self._recorder.warn(
                f"checkpoints.watch ({self._spec.checkpoints.watch}) matched no new file, so no checkpoint "
                "was collected. The pattern is relative to the rank's working folder."
            )

    def _is_first(self, topic: str, text: str = "", most: float = math.inf) -> bool:
        """Every rank may say the same."""
        told = self._told[topic]
        if is_first := text not in told and len(told) < most:
            told.add(text)
        return is_first

    def _own_time(self, member: Member, when: float) -> float:
        return when - self._site.clock_lead[member.offer.id]

    def _on_ending(self, member: Member, report: dict[str, Any]) -> None:
        rank, failure = report["rank"], None
        if report["awaited_standby"]:
            self._site.standbys.give_up()
        if report["code"] and not report["killed"]:
            self._has_failed = True
            # Masked first, since a headline could cut a secret in two.
            report = report | {"error": self._recorder.secrets.hide(report["error"])}
            report |= {"time": self._own_time(member, report["time"])}
            failure = diagnose(
                None if rank == ev.SCHEDULER else rank, report, isinstance(self._spec.run, str)
            )
        if report["kind"] == "exit":
            self._recorder.rank_entered(
                rank, "killed" if report["killed"] else "failed" if failure else "exited"
            )
        if report["kind"] == "exit" and not report["killed"]:
            self._post(ev.Exited(self._attempt, rank, failure))
        elif failure and rank != ev.SCHEDULER:
            self.fail(failure)


def failure_of(error: LaunchError, kind: str) -> Failure:
    if isinstance(error, RayLost):
        advice = "Look for a lack of memory there, or for something that kills Ray's processes."
        return Failure("ray_lost", str(error), -math.inf, None, 1, Blame.LOST, error.may_restart, advice)
    if isinstance(error, NodeDiskFull):
        return Failure("disk_full", f"the disk is full {error}", time.time(), retry=False, advice=DISK_ADVICE)
    return Failure(
        getattr(error, "kind", kind), str(error), time.time(), exit_code=error.exit_code, retry=False
    )
