"""One attempt, as the driver carries it out: starting, stopping and ending its processes."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import replace
from typing import Any

from ranklaunch.background import every
from ranklaunch.cluster.interface import ActorNeverCame, RayLost
from ranklaunch.control import events as ev
from ranklaunch.control.failures import Failure
from ranklaunch.control.known_errors import DISK_ADVICE, Blame
from ranklaunch.driver.agent_client import AgentClient, AgentLost
from ranklaunch.driver.collector import Collector, restore_folder
from ranklaunch.driver.folders import Folders
from ranklaunch.driver.meeting import claim_ports
from ranklaunch.driver.news import NewsDesk
from ranklaunch.driver.node_saves import NodeSaves
from ranklaunch.driver.orders import Orders
from ranklaunch.driver.outputs import Outputs
from ranklaunch.driver.patience import Patience
from ranklaunch.driver.recorder import Recorder
from ranklaunch.driver.replacing import Replacer
from ranklaunch.driver.worker_group import WorkerGroup
from ranklaunch.errors import DiskFull, LaunchError
from ranklaunch.plan import environment
from ranklaunch.spec.model import JobSpec
from ranklaunch.spec.rules import watches_folders
from ranklaunch.store import provenance
from ranklaunch.store.checkpoints import Checkpoint
from ranklaunch.text import some_of
from ranklaunch.wire import requests as rq
from ranklaunch.wire.events import CheckpointStaged, ImageStaged, Phase
from ranklaunch.wire.messages import R, Request

_STACK_SECONDS = 7  # a second more than an agent gives each of its ranks
_PACKAGES_SECONDS = 20


class Attempt:
    def __init__(
        self, number: int, group: WorkerGroup, recorder: Recorder, post: Callable[[ev.Event], None]
    ) -> None:
        self.number, self.spec, self.group, self.recorder = number, group.spec, group, recorder
        self.has_failed = False
        self.news = NewsDesk(self, post)
        self._post, self._spawn = post, group.listener.spawn
        self._collector = Collector(self.spec, number, recorder)
        self._folders = (
            Folders(number, group, recorder, self._collector) if watches_folders(self.spec) else None
        )
        self._node_saves = NodeSaves(number, group, self._collector)
        self._outputs = Outputs(number, group, recorder, self.fail_with)
        self._patience = Patience(self.spec.timeouts)
        self._has_processes = self._was_asked_to_stop = self._is_ending = self._only_outputs_remain = False
        self._starting: asyncio.Future[None]
        self._listing: asyncio.Future[None] | None = None
        self._awaiting_nodes: asyncio.Future[None] | None = None
        self._transfers: set[asyncio.Future[None]] = set()
        self._turns: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)  # by rank

    # Orders from the machine

    def start(self, replacer: Replacer) -> None:
        self._starting = self._spawn(self._start(replacer))

    async def release_barrier(self, ranks: tuple[int, ...]) -> None:
        released = set(ranks)
        await every(self._ask(agent, rq.Release(released & {*agent.ranks})) for agent in self.group.agents)

    async def ask_to_stop(self) -> None:
        await asyncio.wait([self._starting])
        calls = await every(self._ask(agent, rq.Hold()) for agent in self.group.agents)
        if furthest_call := max(filter(None, calls), default=0):
            self._post(ev.StopAgreed(self.number))
            self.recorder.tell("stopping: the ranks finish a step together and save")
        else:
            self.recorder.tell("stopping: no rank has called should_stop(), so they get SIGTERM")
        stop = rq.StopAt(furthest_call + 1, with_sigterm=not furthest_call)
        await every(self._ask(agent, stop) for agent in self.group.agents)

    async def take_stacks(self, name: str) -> ev.StacksTaken:
        found: dict[int, rq.Stack] = {}

        async def take(agent: AgentClient) -> None:
            try:
                stacks = await asyncio.wait_for(self._ask(agent, rq.TakeStacks()), _STACK_SECONDS)
            except asyncio.TimeoutError:
                stacks = dict.fromkeys(agent.ranks, rq.Stack(suspended=True))
            found.update(stacks or {})

        await every(map(take, self.group.agents if self._has_processes else ()))
        rows = self.recorder.status["ranks"]
        self.recorder.write_stacks(name, [{**rows[rank], **found[rank]._asdict()} for rank in sorted(found)])
        frames = {rank: stack.frames for rank, stack in found.items()}
        return ev.StacksTaken(self.number, frames, [rank for rank in found if found[rank].suspended])

    async def pass_to_debugger(self, rank: int, line: str) -> None:
        await every(
            self._ask(agent, rq.DebugLine(rank, line)) for agent in self.group.agents if rank in agent.ranks
        )

    def commit(self, order: ev.Commit) -> None:
        self._track(self._collector.commit(order))

    def hurry(self) -> None:
        """A stop has been asked for."""
        self._was_asked_to_stop = True
        self._patience.stop_requested(self._is_ending)

    async def end(self) -> None:
        self._is_ending = True
        ending = self._spawn(self._end())
        while not (await asyncio.wait([ending], timeout=1))[0]:
            for agent in self._patience.after_a_second(self.group.agents, self._only_outputs_remain):
                self._abandon(agent)

    async def store_the_last_save(self) -> None:
        """As the run ends, for `launch resume`; and before ranks move to another node."""
        try:
            await self._node_saves.store_the_newest(self._stored_step(), self._first_to_avoid())
        except (AgentLost, LaunchError, OSError) as error:
            self.recorder.warn(f"the newest save on the nodes was not stored: {error}")
            with contextlib.suppress(OSError):
                await self._collector.discard_incomplete()

    # News from the nodes

    def order_save(self, step: int) -> None:
        async def order(request: rq.SaveAt) -> None:
            await every(self._ask(agent, request) for agent in self.group.agents)

        if not self._is_ending:
            self._spawn(order(self._node_saves.order_for(step, is_storing=bool(self._transfers))))

    def receive(self, agent: AgentClient, staged: CheckpointStaged | ImageStaged) -> None:
        if isinstance(staged, ImageStaged):
            self._track(self._receive_image(agent, staged))
        else:
            self._track(self._receive_checkpoint(agent, staged))

    def collect_folders(self, is_over: bool = False) -> None:
        async def commit(step: int) -> None:
            self._post(ev.CheckpointArrived(self.number, 0, step))

        if self._folders and self._has_processes:
            ended_well = is_over and all(
                row["phase"] == Phase.EXITED for row in self.recorder.status["ranks"]
            )
            self._track(self._folders.collect(commit, is_over, ended_well))

    def prune_if_due(self) -> None:
        if self.recorder.nans.finite_step > self._collector.awaits_loss_after and not self._is_ending:
            self._collector.awaits_loss_after = math.inf
            self._track(self._collector.prune(is_training=True))

    def fail(self, failure: Failure) -> None:
        self.has_failed = True
        self._post(ev.Failed(self.number, failure if self._has_processes else replace(failure, rank=None)))

    def fail_with(self, error: Exception, kind: str = "storage") -> None:
        message, now = str(error), time.time()
        match error:
            case RayLost(may_restart=may_restart):
                advice = "Look for a lack of memory there, or for something that kills Ray's processes."
                self.fail(Failure("ray_lost", message, -math.inf, None, 1, Blame.LOST, may_restart, advice))
            case ActorNeverCame():
                self.fail(Failure("actor_lost", message, now, blame=Blame.LOST))
            case DiskFull():
                message = f"the disk is full {error}"
                self.fail(Failure("disk_full", message, now, retry=False, advice=DISK_ADVICE))
            case LaunchError(exit_code=code):
                self.fail(Failure(getattr(error, "kind", kind), message, now, exit_code=code, retry=False))
            case OSError():
                self.fail(self.recorder.disk_failure(error))
            case _:
                raise error

    # The work behind them

    async def _start(self, replacer: Replacer) -> None:
        spec, group, recorder = self.spec, self.group, self.recorder
        async with self._failures_posted("setup"):
            await replacer.make_ready(before_moving=self.store_the_last_save)
            plan = group.plan
            if len(plan.ranks) < group.wanted_ranks:
                recorder.warn(_fewer_ranks(len(plan.nodes), len(plan.ranks), group.wanted_ranks))
                self._awaiting_nodes = self._spawn(self._await_nodes(replacer))
            await self._outputs.collect_earlier()
            await group.code.level(group.agents)
            recorder.note_code(self.number, group.code.hashes, group.code.written_by_setup)
            standbys = await group.standbys.ensure(plan, group.agents)
            ports = await claim_ports(spec, plan, group.agents)
            from_step, handed_back = await self._hand_back()
            run_id = recorder.writer.run.record()["id"]
            setting = environment.Attempt(self.number, *ports, *handed_back, from_step or 0, run_id)

            self._has_processes = True
            recorder.attempt_started(self.number, plan, group.agents, from_step)
            nodes = [group.agents[rank.node].name for rank in plan.ranks]
            self._post(ev.Started(self.number, len(plan.ranks), from_step, nodes))
            orders = Orders(group, setting, recorder)
            starts = map(orders.start, plan.ranks_by_node(), standbys, self._outputs.plan_rescue())
            await every(map(self._ask, group.agents, starts))
            self._spawn(group.warm_the_spares())
            if recorder.writer.run.provenance_facts()["packages"] is None:
                self._listing = self._spawn(self._list_packages())

    async def _list_packages(self) -> None:
        node = self.group.plan.nodes[0]
        argv = ["nice", node.python, "-c", provenance.LIST_PACKAGES]
        with contextlib.suppress(AgentLost, LaunchError):
            output = await self.group.agents[0].ask(rq.RunCommand(argv, dict(node.env), _PACKAGES_SECONDS))
            if packages := provenance.packages_in(output):
                self.recorder.note_packages(packages)

    async def _await_nodes(self, replacer: Replacer) -> None:
        await replacer.until_nodes_are_back()
        self._post(ev.NodesAreBack(self.number))

    async def _hand_back(self) -> tuple[int | None, tuple[dict[int, str], dict[int, str]]]:
        """The step to go on from, with each rank's folder and weights file."""
        self._collector.withdraw_from(before := self._first_to_avoid())
        if on_nodes := await self._node_saves.choose(self._stored_step(), before):
            return on_nodes[0], (on_nodes[1], {})
        if checkpoint := await self._checkpoint_to_go_on_from():
            return checkpoint.step, await self._collector.hand_back(checkpoint, self.group)
        return None, ({}, {})

    def _first_to_avoid(self) -> float:
        return self.recorder.nans.first_to_avoid(self.recorder.writer.run.checkpoints.steps())

    def _stored_step(self) -> int:
        return max(self.recorder.writer.run.checkpoints.steps(), default=0)

    async def _checkpoint_to_go_on_from(self) -> Checkpoint | None:
        folders = self._folders if self.number > 1 else None
        if folders:
            await folders.watch()
            await folders.before_restart(lambda step: self._collector.commit(ev.Commit(step)))
        checkpoint = await self._collector.newest_whole()
        if checkpoint is None and self.number > 1:
            self.recorder.warn(_starting_over(self.spec))
        if folders:
            await folders.hand_back(checkpoint)
        if self._folders:
            await self._folders.watch()
        return checkpoint

    async def _end(self) -> None:
        if not self._has_processes:
            self._starting.cancel()
        await asyncio.wait([self._starting])
        if self._awaiting_nodes:
            self._awaiting_nodes.cancel()
        await every(map(self._end_on, self.group.agents))
        self.collect_folders(is_over=True)
        while self._transfers:
            await asyncio.wait(self._transfers)
        async with self._failures_posted():
            await self._collector.discard_incomplete()
            self._collector.withdraw_from(self.recorder.nans.first_bad_step)
            if self._collector.awaits_loss_after < math.inf and not self.has_failed:
                await self._collector.prune(is_training=False)
        self._only_outputs_remain = True
        await self._outputs.collect()
        await every(map(self._clear_node, self.group.agents if self._has_processes else ()))
        if not self.recorder.writer.run.checkpoints.steps():
            self.news.warn_of_idle_watch()
        if self._has_processes and not (self.has_failed or self._was_asked_to_stop):
            self.news.warn_if_not_saved()
        if self._listing and not self.has_failed:  # a restart must not wait for it
            await asyncio.wait([self._listing])
        self._post(ev.Settled(self.number))

    async def _end_on(self, agent: AgentClient) -> None:
        """Returns once all that its ranks wrote, or its loss, has been passed on."""
        await self._ask(agent, rq.EndAttempt())
        await agent.drained.wait()
        if not agent.is_lost:
            agent.drained.clear()

    async def _clear_node(self, agent: AgentClient) -> None:
        await self._ask(agent, rq.ForgetAttempt())
        await self._ask(agent, rq.Remove([restore_folder(agent.facts.scratch)]))

    async def _receive_checkpoint(self, agent: AgentClient, staged: CheckpointStaged) -> None:
        rank, step = staged.rank, staged.step
        async with self._turns[rank]:  # a rank's checkpoints arrive in the order in which it saved them
            if staged.left_out:
                self.recorder.warn(
                    f"rank {rank}'s checkpoint of step {step} lacks {some_of(staged.left_out)}: "
                    "a broken or circular link, or no plain file. Write files, or links that lead to some."
                )
            if staged.files:
                try:
                    await self._collector.receive(agent, staged)
                except OSError as error:
                    self.fail_with(error)
                    if not staged.in_place:
                        await agent.ask(rq.KeepCheckpoint(staged.folder, rank, step))
                    return
                self._post(ev.CheckpointArrived(self.number, rank, step, staged.is_part))
            else:
                self.recorder.warn(f"rank {rank} wrote no file into its checkpoint of step {step}")
            if not staged.in_place:
                await agent.ask(rq.Remove([staged.folder]))

    async def _receive_image(self, agent: AgentClient, staged: ImageStaged) -> None:
        try:
            await self._collector.receive_image(agent, staged)
        except (LaunchError, OSError) as error:  # no picture is worth the job
            self.news.lost_image(staged.rank, staged.step, str(error))

    def _abandon(self, agent: AgentClient) -> None:
        agent.was_abandoned = True
        agent.dismiss()
        if self._patience.is_used_up:
            self.recorder.warn(f"stopping without the rest of the outputs on {agent.host} (timeouts.stop)")
            return self._post(ev.CutShort(self.number))
        message = f"collecting files on {agent.host} made no progress for {self._patience.limit:g} s"
        advice = "Check that node's disks and network mounts. timeouts.storage sets the limit."
        self.fail(Failure("storage", message, time.time(), retry=False, advice=advice))

    async def _ask(self, agent: AgentClient, request: Request[R]) -> R | None:
        """None after a failure, which has then been posted."""
        async with self._failures_posted("setup" if isinstance(request, rq.Start) else "storage"):
            return await agent.ask(request)
        return None

    @contextlib.asynccontextmanager
    async def _failures_posted(self, kind: str = "storage") -> AsyncIterator[None]:
        try:
            yield
        except AgentLost as lost:
            await lost.agent.drained.wait()  # its poll reports the loss
        except (LaunchError, OSError) as error:
            self.fail_with(error, kind)

    def _track(self, work: Coroutine[Any, Any, None]) -> None:
        async def transfer() -> None:
            async with self._failures_posted():
                await work

        self._transfers.add(task := self._spawn(transfer()))
        task.add_done_callback(self._transfers.discard)


def _starting_over(spec: JobSpec) -> str:
    if spec.checkpoints.every:
        remedy = "checkpoints.every has brought none so far."
    elif spec.recipe:
        remedy = "params.checkpoint_every says how often the recipe saves."
    elif spec.checkpoints.watch:
        remedy = f"checkpoints.watch ({spec.checkpoints.watch}) has brought none so far."
    else:
        remedy = "To get some, set checkpoints.every: auto, or name the script's files in checkpoints.watch."
    return f"there is no checkpoint to go on from, so training starts over from the beginning. {remedy}"


def _fewer_ranks(nodes: int, ranks: int, wanted: int) -> str:
    return (
        f"going on with {nodes} node(s), as resources.min_nodes allows: {ranks} ranks instead of {wanted}. "
        f"The global batch shrinks to {ranks / wanted:.0%} and the learning rate stays, so the weights will "
        "differ."
    )
