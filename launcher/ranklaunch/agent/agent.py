"""A node's agent: it answers the driver, has the ranks' actors start and end them, and gathers their news."""

import asyncio
import time
from collections import defaultdict

from ranklaunch import files
from ranklaunch.agent.checkpoints.folders import FolderWatch
from ranklaunch.agent.host.host import Host, Meter
from ranklaunch.agent.output.spool import Outbox
from ranklaunch.agent.ranks.actors import RankActors
from ranklaunch.background import every
from ranklaunch.wire import events as ev
from ranklaunch.wire import requests as rq
from ranklaunch.wire.messages import R, Request, reply_or_problem
from ranklaunch.wire.orders import ProcessOrder

_PROCESS_SECONDS = 2.0
_CARD_SECONDS = 5.0  # a vendor's tool costs more than reading /proc


class Agent:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._outbox = Outbox(host.scratch)
        self.actors = RankActors(self.hear)
        self._pids: dict[int, int] = {}  # by rank
        self._usage: defaultdict[int, ev.Usage] = defaultdict(ev.Usage)  # since the last poll
        self._tasks: list[asyncio.Future[None]] = []  # of the attempt
        self._blocks_hashed = 0
        self._holds_output = False
        self._asked_at = time.monotonic()
        self._lease: asyncio.Future[None] | None = None

    async def answer(self, request: Request[R]) -> object:
        self._asked_at = time.monotonic()
        return await reply_or_problem(self._serve(request))

    def hear(self, event: ev.Event) -> None:
        if isinstance(event, ev.Running) and event.pid and event.rank >= 0:
            self._pids[event.rank] = event.pid
        elif isinstance(event, ev.Metrics) and self._host.folders:
            for when, step, _ in event.points:
                self._host.folders.steps.note(step, when)
        self._outbox.put(event)
        self._hold_output_if_full()

    def _hold_output_if_full(self) -> None:
        if (is_full := self._outbox.is_full and bool(self._tasks)) != self._holds_output:
            self._holds_output = is_full
            self._holding = asyncio.ensure_future(self.actors.ask_all(rq.HoldOutput(is_full)))

    async def _serve(self, request: Request[R]) -> object:
        host, actors = self._host, self.actors
        match request:
            case rq.Poll():
                return request.reply(await self._news())
            case rq.HostRequest():
                return await asyncio.to_thread(host.serve, request)
            case rq.HoldLease(seconds):
                self._lease = self._lease or asyncio.ensure_future(self._leave_when_unasked(seconds))
            case rq.Prepare():
                return request.reply(await host.prepare(request))
            case rq.RunCommand():
                return request.reply(await host.run(request))
            case rq.EndCommands():
                host.end_commands()
            case rq.Start():
                await self._start(request)
            case rq.Hold():
                return request.reply(max(await actors.ask_all(request), default=0))
            case rq.TakeStacks():
                return request.reply(await actors.stacks())
            case rq.EndAttempt():
                await self._end_attempt()
            case rq.RankRequest():
                await actors.ask_all(request)
            case rq.Close():
                await self._end_attempt()
                await asyncio.to_thread(host.close)
            case _:
                raise NotImplementedError(request)
        return None

    async def _start(self, request: rq.Start) -> None:
        async def start(order: ProcessOrder) -> None:
            await asyncio.to_thread(self._host.make_folders, order)
            await self.actors.start(order)

        self._host.plan_rescue(request.rescue_folder, request.outputs)
        self._outbox.gather_seconds, self._pids = request.gather_seconds, {}
        await every(map(start, request.processes))
        processes, cards = self._host.meters(request.device, request.processes[-1].env)
        self._meter(_PROCESS_SECONDS, processes, self._pids)
        if request.device != "cpu":
            self._meter(_CARD_SECONDS, cards, dict(request.cards))
        if self._host.folders:
            watching = self._watch(self._host.folders, request.processes[0].attempt)
            self._tasks.append(asyncio.ensure_future(watching))

    async def _end_attempt(self) -> None:
        while self._tasks:
            self._tasks.pop().cancel()
        await self.actors.ask_all(rq.EndAttempt())
        self._host.claims.release_ports()
        self._outbox.drain()

    async def _news(self) -> ev.News:
        events, output, is_drained = await self._outbox.take()
        self._hold_output_if_full()
        before, self._blocks_hashed = self._blocks_hashed, files.blocks_hashed + self.actors.busy_beats
        usage, self._usage = dict(self._usage), defaultdict(ev.Usage)
        return ev.News(events, output, usage, before != self._blocks_hashed, is_drained)

    def _meter(self, seconds: float, read: Meter, ids: dict[int, int]) -> None:
        """`ids` are those that `read` knows the ranks by."""

        async def meter() -> None:
            try:
                while True:
                    await asyncio.sleep(seconds)
                    found = await asyncio.to_thread(read, list(ids.values()))
                    for rank in (rank for rank in ids if ids[rank] in found):
                        self._usage[rank].update(found[ids[rank]])
            except Exception as error:  # no fault of a meter is worth the job
                self.hear(ev.Diagnostic(f"no more usage figures: {error!r}"))

        self._tasks.append(asyncio.ensure_future(meter()))

    async def _watch(self, folders: FolderWatch, attempt: int) -> None:
        told: set[object] = set()
        while True:
            began = time.monotonic()
            try:
                saves = (await asyncio.to_thread(folders.look)).items()
                quiet: set[object] = {
                    (id_, s.modified, *s.pointers.values()) for id_, s in saves if s.is_quiet and s.fresh
                }
                if quiet - told:
                    self.hear(ev.FoldersChanged(attempt))
                told = quiet
            except OSError as error:  # a network disk may come back
                self.hear(ev.Diagnostic(f"the checkpoint folders cannot be read: {error}"))
            await asyncio.sleep(max(0.25, min(30, 10 * (time.monotonic() - began))))  # a slow disk is spared

    async def _leave_when_unasked(self, seconds: float) -> None:
        while time.monotonic() - self._asked_at < seconds:
            await asyncio.sleep(0.5)
        self._host.leave()
