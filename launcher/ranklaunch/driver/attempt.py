"""One attempt, as the driver carries it out: starting, hearing from, stopping and ending its processes."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import replace
from typing import Any

from ranklaunch.background import every
from ranklaunch.cluster.hosts import RayLost
from ranklaunch.cluster.member import Member, MemberLost, NodeDiskFull
from ranklaunch.control import events as ev
from ranklaunch.control.failures import Failure, diagnose
from ranklaunch.control.known_errors import DISK_ADVICE, Blame
from ranklaunch.driver.collector import Collector, restore_folder
from ranklaunch.driver.orders import Orders
from ranklaunch.driver.outputs import Outputs
from ranklaunch.driver.patience import Patience
from ranklaunch.driver.recorder import Recorder
from ranklaunch.driver.sampling import sample_usage
from ranklaunch.driver.site import Site
from ranklaunch.errors import LaunchError
from ranklaunch.plan import environment
from ranklaunch.spec.model import Device, JobSpec
from ranklaunch.store.logs import Source
from ranklaunch.text import some_of

_STACK_SECONDS = 6
_MOST_FAILED_LINES = 10
Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Future[None]]


class Attempt:
    def __init__(
        self,
        number: int,
        spec: JobSpec,
        site: Site,
        recorder: Recorder,
        post: Callable[[ev.Event], None],
        spawn: Spawn,
    ) -> None:
        self.number = number
        self._spec, self._site, self._recorder, self._post, self._spawn = spec, site, recorder, post, spawn
        self._collector = Collector(spec, number, recorder)
        self._outputs = Outputs(
            number, site, recorder, lambda error: self._fail(recorder.disk_failure(error))
        )
        self._patience = Patience(spec.timeouts)
        self._is_ending = self._only_outputs_remain = self._has_failed = False
        self._failed_lines: set[str] = set()
        self._orders: Orders | None = None  # set once processes are being started
        self._starting: asyncio.Future[None] | None = None
        self._sampling: asyncio.Future[None] | None = None
        self._transfers: set[asyncio.Future[None]] = set()
        self._watch_matched: list[bool] = []
        self._notes: set[str] = set()

    # Orders from the machine

    def start(self, previous_device: Device | None) -> None:
        self._starting = self._spawn(self._start(previous_device))

    async def release_barrier(self, ranks: tuple[int, ...]) -> None:
        await self._ask("release", ranks=ranks)

    async def ask_to_stop(self) -> None:
        await self._until_started()
        furthest_call = max((calls or 0 for calls in await self._ask("hold")), default=0)
        await self._ask("stop_at", furthest_call + 1)
        if furthest_call:
            self._post(ev.StopAgreed(self.number))
            self._recorder.tell("stopping: the ranks finish a step together and save")
        else:
            self._recorder.tell("stopping: no rank has called should_stop(), so they get SIGTERM")
            await self._ask("terminate")

    async def take_stacks(self, name: str) -> ev.StacksTaken:
        async def stack(rank: int) -> dict[str, Any] | None:
            try:
                asking = self._site.members[rank].call("stack", rank)
                return await asyncio.wait_for(asking, _STACK_SECONDS)  # type: ignore[no-any-return]
            except asyncio.TimeoutError:
                return {"frames": [], "suspended": True}
            except MemberLost:
                return None
            except Exception as error:  # no stack is worth the job
                self._recorder.warn(f"the stack of rank {rank} could not be read: {error}")
                return {"frames": [], "suspended": False}

        rows = self._recorder.status["ranks"] if self._orders else []
        found = await asyncio.gather(*(stack(row["rank"]) for row in rows))
        stacks = [row | stack for row, stack in zip(rows, found, strict=True) if stack]
        self._recorder.write_stacks(name, stacks)
        frames = {stack["rank"]: stack["frames"] for stack in stacks}
        return ev.StacksTaken(self.number, frames, [stack["rank"] for stack in stacks if stack["suspended"]])

    def commit(self, order: ev.Commit) -> None:
        committing = self._collector.commit(order)

        async def commit() -> None:
            async with self._failures_posted():
                await committing

        self._track(commit())

    def hurry(self) -> None:
        """A stop has been asked for."""
        self._patience.stop_requested(self._is_ending)

    async def end(self) -> None:
        self._is_ending = True
        ending = self._spawn(self._end())
        while not (await asyncio.wait([ending], timeout=1))[0]:
            for member in self._patience.after_a_second(self._site.members, self._only_outputs_remain):
                self._abandon(member)

    async def _end(self) -> None:
        site = self._site
        if self._starting and not self._orders:
            self._starting.cancel()
        await self._until_started()
        if self._sampling:
            self._sampling.cancel()
        await every(map(site.links.end_attempt, site.members))
        while self._transfers:
            await asyncio.wait(self._transfers)
        async with self._failures_posted():
            await self._collector.discard_incomplete()
        self._only_outputs_remain = True
        await self._outputs.collect()
        if self._orders:
            await every(map(self._clear_node, site.members))
        if self._watch_matched and not any(self._watch_matched) and not self._has_failed:
            self._recorder.warn(
                f"checkpoints.watch ({self._spec.checkpoints.watch}) matched no new file, so no checkpoint "
                "was collected. The pattern is relative to the rank's working folder."
            )
        self._post(ev.Settled(self.number))

    # News from the nodes

    def on_event(self, member: Member, event: dict[str, Any]) -> None:
        kind, rank, recorder = event["kind"], event["rank"], self._recorder
        if kind in ("exit", "error"):
            self._on_ending(member, event)
        elif kind == "unsupervised":
            message = f"supervising a process on {member.host} failed: {event['text']}"
            blamed = None if rank == ev.SCHEDULER else rank
            self._fail(Failure("supervision", message, time.time(), blamed, retry=event["may_pass"]))
        elif kind == "pid":
            recorder.update_rank(rank, pid=event["pid"])
            self._site.standbys.note_plain(event["why_plain"])
        elif rank == ev.SCHEDULER:
            return
        elif kind == "metrics":
            points = [(self._own_time(member, when), step, values) for when, step, values in event["points"]]
            recorder.add_metrics(self.number, rank, points)
            if any(event.get("epochs", ())):
                recorder.update(epochs=list(event["epochs"]))
            for step in dict.fromkeys((points[0][1], points[-1][1])):
                self._post(ev.Stepped(self.number, rank, step))
        elif kind == "phase":
            recorder.rank_entered(rank, event["phase"])
            self._post(ev.EnteredPhase(self.number, rank, event["phase"]))
        elif kind == "barrier":
            recorder.rank_entered(rank, "waiting", may_go_on=not event["is_main"])
            self._post(ev.AtBarrier(self.number, rank, event["is_main"]))
        elif kind == "checkpoint":
            self._track(self._receive_checkpoint(member, rank, event))
        elif kind == "image":
            self._track(self._receive_image(member, rank, event))
        elif kind == "lost_image":
            self._tell_of_lost_image(rank, event["step"], event["text"])
        elif kind == "digest":
            self._post(ev.Digested(self.number, rank, event["digest"], event["basis"]))
        elif kind in ("joined", "optimizer"):
            self._post((ev.Joined if kind == "joined" else ev.MadeOptimizer)(self.number, rank))
        elif kind == "framework":
            recorder.update(versions=recorder.status["versions"] | event["versions"])
        elif kind == "total_steps":
            recorder.update(total_steps=event["steps"])
        elif kind == "note" and event["text"] not in self._notes:
            self._notes.add(event["text"])
            recorder.tell(event["text"])
        elif kind == "left_behind" and kind not in self._notes:
            self._notes.add(kind)
            recorder.warn(
                f"rank {rank}'s command ended while `{'`, `'.join(event['commands'])}` still ran, so that "
                "was killed. If it is the training, take the & off its line, or end the script with `wait`."
            )
        elif kind == "failed_line":
            self._tell_of_line(rank, f"{event['subject']} failed with exit code {event['code']}")
        elif kind == "watched":
            self._watch_matched.append(event["matched"])
        elif kind == "trouble":
            error = NodeDiskFull if event["errno"] in (errno.ENOSPC, errno.EDQUOT) else LaunchError
            self._fail(
                _failure_of(error(f"on {member.offer.host}, {event['doing']}: {event['text']}"), "storage")
            )

    def on_log(self, member: Member, chunk: tuple[Any, ...]) -> None:
        attempt, rank, stream, when, data = chunk
        self._recorder.add_log(Source(attempt, rank, stream), self._own_time(member, when), data)
        self._post(ev.Printed(attempt, rank))

    def on_lost(self, member: Member, failure: Failure) -> None:
        members = self._site.members
        self._fail(
            replace(failure, rank=members.index(member) if self._orders and member in members else None)
        )

    def on_ray_lost(self, error: RayLost) -> None:
        self._fail(_failure_of(error, "ray_lost"))

    def _tell_of_line(self, rank: int, text: str) -> None:
        if text not in self._failed_lines and len(self._failed_lines) < _MOST_FAILED_LINES:
            self._failed_lines.add(text)
            self._recorder.warn(f"in the `run` of rank {rank}, {text}, and the rest went on")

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
            self._post(ev.Exited(self.number, rank, failure))
        elif failure and rank != ev.SCHEDULER:
            self._fail(failure)

    # The work behind them

    async def _start(self, previous_device: Device | None) -> None:
        spec, site = self._spec, self._site
        async with self._failures_posted("setup"):
            if not site.is_ready:
                await site.release()
                await site.assemble(previous_device)
            plan = site.plan
            if len(plan.ranks) < site.wanted_ranks:
                self._recorder.warn(_fewer_ranks(len(plan.nodes), len(plan.ranks), site.wanted_ranks))
            await self._outputs.collect_earlier()
            self._recorder.note_code(self.number, await site.level_code())
            standbys = await site.standbys.ensure(plan, site.nodes)
            ports = await site.claim_ports(environment.port_count(spec, plan), environment.MEETING_PORTS)
            hccl_count = environment.HCCL_PORT_COUNT if plan.device == "ascend" else 0
            hccl_ports = await site.claim_ports(hccl_count, environment.HCCL_PORTS)
            checkpoint = await self._collector.newest_whole()
            if checkpoint is None and self.number > 1:
                self._recorder.warn(_starting_over(spec))
            handed_back = await self._collector.hand_back(checkpoint, site) if checkpoint else ({}, {})
            setting = environment.Attempt(
                self.number, ports, hccl_ports[0] if hccl_ports else None, *handed_back
            )
            from_step = checkpoint.step if checkpoint else None

            orders = self._orders = Orders(spec, site, setting, self._recorder, from_step, standbys)
            supervisors = [site.facts[member]["pid"] for member in site.members]
            self._recorder.attempt_started(self.number, plan, supervisors, from_step)
            self._sampling = self._spawn(sample_usage(site, self._recorder))
            self._post(ev.Started(self.number, len(plan.ranks), from_step))
            await self._outputs.plan_rescue(orders.outputs)
            if environment.needs_scheduler(spec, plan):
                await site.members[0].call("start", orders.scheduler())
            await every(member.call("start", orders.rank(rank)) for rank, member in enumerate(site.members))

    async def _receive_checkpoint(self, member: Member, rank: int, offer: dict[str, Any]) -> None:
        async with self._collector.turn_of(rank), self._failures_posted():
            if offer["left_out"]:
                self._recorder.warn(
                    f"rank {rank}'s checkpoint of step {offer['step']} lacks {some_of(offer['left_out'])}: "
                    "a broken or circular link, or no plain file. Write files, or links that lead to some."
                )
            if offer["files"]:
                try:
                    await self._collector.receive(member, rank, offer)
                except OSError as error:
                    self._fail(self._recorder.disk_failure(error))
                    await self._outputs.keep_checkpoint(rank, offer["step"], offer["folder"])
                    return
                self._post(ev.CheckpointArrived(self.number, rank, offer["step"]))
            else:
                self._recorder.warn(f"rank {rank} wrote no file into its checkpoint of step {offer['step']}")
            await member.call("remove", offer["folder"])

    async def _receive_image(self, member: Member, rank: int, offer: dict[str, Any]) -> None:
        try:
            await self._collector.receive_image(member, rank, offer["step"], offer["file"])
        except (LaunchError, OSError) as error:  # no picture is worth the job
            self._tell_of_lost_image(rank, offer["step"], str(error))
        except MemberLost:
            pass  # for its link to report

    def _tell_of_lost_image(self, rank: int, step: int, reason: str) -> None:
        if "lost_image" not in self._notes:
            self._notes.add("lost_image")
            self._recorder.warn(f"an image of rank {rank} at step {step} was not stored: {reason}")

    def _abandon(self, member: Member) -> None:
        member.was_abandoned = True
        member.dismiss()
        if self._patience.is_used_up:
            self._recorder.warn(f"stopping without the rest of the outputs on {member.host} (timeouts.stop)")
            self._post(ev.CutShort(self.number))
            return
        message = f"collecting files on {member.host} made no progress for {self._patience.limit:g} s"
        advice = "Check that node's disks and network mounts. timeouts.storage sets the limit."
        self._fail(Failure("storage", message, time.time(), retry=False, advice=advice))

    async def _clear_node(self, member: Member) -> None:
        async with self._failures_posted():
            await member.call("forget_attempt")
            await member.call("remove", restore_folder(self._site.facts[member]["scratch"]))

    async def _ask(self, method: str, *args: Any, ranks: tuple[int, ...] | None = None) -> list[Any]:
        """Each rank's answer, or None where its actor could give none."""

        async def ask(rank: int) -> Any:
            async with self._failures_posted():
                return await self._site.members[rank].call(method, rank, *args)

        return await every(map(ask, range(len(self._site.members)) if ranks is None else ranks))

    @contextlib.asynccontextmanager
    async def _failures_posted(self, kind: str = "storage") -> AsyncIterator[None]:
        try:
            yield
        except MemberLost as lost:
            if not await self._site.links.await_verdict(lost.member):
                message = f"an actor on {lost.member.offer.host} was lost while it started"
                self._fail(Failure("actor_lost", message, time.time(), blame=Blame.LOST))
        except LaunchError as error:
            self._fail(_failure_of(error, kind))
        except OSError as error:
            self._fail(self._recorder.disk_failure(error))

    async def _until_started(self) -> None:
        if self._starting:
            await asyncio.wait([self._starting])

    def _track(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._spawn(work)
        self._transfers.add(task)
        task.add_done_callback(self._transfers.discard)

    def _fail(self, failure: Failure) -> None:
        self._has_failed = True
        self._post(ev.Failed(self.number, failure))

    def _own_time(self, member: Member, when: float) -> float:
        return when - self._site.clock_lead[member.offer.id]


def _failure_of(error: LaunchError, kind: str) -> Failure:
    if isinstance(error, RayLost):
        advice = "Look for a lack of memory there, or for something that kills Ray's processes."
        return Failure("ray_lost", str(error), -math.inf, None, 1, Blame.LOST, error.may_restart, advice)
    if isinstance(error, NodeDiskFull):
        return Failure("disk_full", f"the disk is full {error}", time.time(), retry=False, advice=DISK_ADVICE)
    return Failure(
        getattr(error, "kind", kind), str(error), time.time(), exit_code=error.exit_code, retry=False
    )


def _starting_over(spec: JobSpec) -> str:
    if spec.recipe:
        remedy = "params.checkpoint_every says how often the recipe saves."
    elif spec.checkpoints.watch:
        remedy = f"checkpoints.watch ({spec.checkpoints.watch}) has brought none so far."
    else:
        remedy = "To get some, name the script's files in checkpoints.watch, or save with job.checkpoint."
    return f"there is no checkpoint to go on from, so training starts over from the beginning. {remedy}"


def _fewer_ranks(nodes: int, ranks: int, wanted: int) -> str:
    return (
        f"going on with {nodes} node(s), as resources.min_nodes allows: {ranks} ranks instead of {wanted}. "
        f"The global batch shrinks to {ranks / wanted:.0%} and the learning rate stays, so the weights will "
        "differ."
    )
