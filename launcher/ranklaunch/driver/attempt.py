"""One attempt, as the driver carries it out: starting, stopping and ending its processes."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import replace
from typing import Any

from ranklaunch.background import every
from ranklaunch.cluster.hosts import RayLost
from ranklaunch.cluster.member import Member, MemberLost
from ranklaunch.control import events as ev
from ranklaunch.control.failures import Failure
from ranklaunch.control.known_errors import Blame
from ranklaunch.driver.collector import Collector, restore_folder
from ranklaunch.driver.news import News, failure_of
from ranklaunch.driver.orders import Orders
from ranklaunch.driver.outputs import Outputs
from ranklaunch.driver.patience import Patience
from ranklaunch.driver.recorder import Recorder
from ranklaunch.driver.sampling import sample_usage
from ranklaunch.driver.site import Site
from ranklaunch.errors import LaunchError
from ranklaunch.plan import environment
from ranklaunch.spec.model import Device, JobSpec
from ranklaunch.text import some_of

_STACK_SECONDS = 6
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
        self._is_ending = self._only_outputs_remain = False
        self._orders: Orders | None = None  # set once processes are being started
        self._starting: asyncio.Future[None] | None = None
        self._sampling: asyncio.Future[None] | None = None
        self._transfers: set[asyncio.Future[None]] = set()
        self.news = News(number, spec, site, recorder, post, self._receive)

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
        self.news.warn_of_idle_watch()
        self._post(ev.Settled(self.number))

    def on_lost(self, member: Member, failure: Failure) -> None:
        members = self._site.members
        self._fail(
            replace(failure, rank=members.index(member) if self._orders and member in members else None)
        )

    def on_ray_lost(self, error: RayLost) -> None:
        self._fail(failure_of(error, "ray_lost"))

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
            await site.level_code()
            self._recorder.note_code(self.number, site.code.hashes, site.code.written_by_setup)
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

    def _receive(self, member: Member, offer: dict[str, Any]) -> None:
        receive = self._receive_image if offer["kind"] == "image" else self._receive_checkpoint
        self._track(receive(member, offer["rank"], offer))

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
            self.news.lost_image(rank, offer["step"], str(error))
        except MemberLost:
            pass  # for its link to report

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
            self._fail(failure_of(error, kind))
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
        self.news.fail(failure)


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
