"""Made-up Ascend servers whose ranks are coroutines. The driver, the agents and the store are real."""

from __future__ import annotations

import asyncio
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from ranklaunch import files
from ranklaunch.agent.agent import Agent
from ranklaunch.agent.host.claims import Claims
from ranklaunch.agent.host.host import Host, Meter
from ranklaunch.agent.host.private_folder import PrivateFolder
from ranklaunch.cluster.interface import Target
from ranklaunch.driver.loop import Driver
from ranklaunch.plan.placement import Offer
from ranklaunch.spec.loading import load_spec
from ranklaunch.store.writer import RunWriter
from ranklaunch.wire import events as ev
from ranklaunch.wire import requests as rq
from ranklaunch.wire.cards import bare_card
from ranklaunch.wire.messages import R, Request
from ranklaunch.wire.orders import ProcessOrder
from ranklaunch_worker.protocol import ALL_REDUCE_TIMED
from simulation.in_process import InProcessCluster

CARDS = 8
Program = Callable[["Rank"], Coroutine[Any, Any, None]]


class Rank:
    """Stands in for a rank's actor and its process. It runs the program anew in each attempt."""

    order: ProcessOrder
    _stop_at: int

    def __init__(self, node: Node, program: Program) -> None:
        self.node, self._program = node, program
        self.stack = ["all_reduce (/lib/mindspore/ops.py:1)"]
        self._running: asyncio.Future[None] | None = None

    # For the program

    def tell(self, event: ev.Event) -> None:
        self.node.agent.hear(event)

    async def step(self, step: int) -> None:
        """Takes until the middle of the next second, then reports five values and prints a line."""
        await asyncio.sleep(1.001 - (time.time() + 0.5) % 1)
        now, jitter = time.time(), (self.number + step) % 7 / 1000
        values = {"loss": 1 / step + jitter, "reader_cost": jitter, "compute_cost": 0.8 + jitter}
        values |= {"batch_cost": 1 + jitter, "ips": 256 - jitter}
        self.tell(ev.Metrics(*self.who, [(now, step, values)]))
        self.tell(ev.Output(*self.who, "stdout", now, b"step %d is done\n" % step))

    def should_stop(self) -> bool:
        self._calls += 1
        return self._calls >= self._stop_at

    def save(self, step: int) -> None:
        folder = Path(tempfile.mkdtemp(dir=self.node.scratch))
        (folder / "step").write_text(str(step))
        self.tell(ev.CheckpointStaged(*self.who, step, str(folder), files.describe_folder(folder)))

    def saved_step(self) -> int:
        folder = self.order.env.get("LAUNCH_CHECKPOINT")
        return int(Path(folder, "step").read_text()) if folder else 0

    # For the agent

    async def ask(self, request: Request[R]) -> R:
        return cast(R, self._serve(request))

    def kill(self) -> None:
        if self._running and self._running.cancel():
            self.tell(ev.Ended(*self.who, -9, time.time(), {}, killed=True))

    def _serve(self, request: Request[R]) -> object:
        match request:
            case rq.StartProcess() if request.order.rank >= 0:
                self._start(request.order)
            case rq.Hold():
                return request.reply(self._calls)
            case rq.StopAt(call):
                self._stop_at = call
            case rq.Release() if self.number in request.ranks:
                self._released.set()
            case rq.TakeStacks():
                return request.reply({self.number: rq.Stack(self.stack)})
            case rq.EndAttempt():
                self.kill()
        return None

    def _start(self, order: ProcessOrder) -> None:
        self.order, self.number, self.attempt = order, order.rank, order.attempt
        self.who = order.attempt, order.rank
        self._calls, self._stop_at, self._released = 0, 1 << 60, asyncio.Event()
        self._running = asyncio.ensure_future(self._run())

    async def _run(self) -> None:
        who = self.who
        for event in (ev.Running(*who, 1000 + self.number), ev.Joined(*who), ev.MadeOptimizer(*who)):
            self.tell(event)
        try:
            await self._program(self)
        except Exception as error:
            self.tell(ev.Ended(*who, 1, time.time(), {"message": repr(error), "traceback": "made up"}))
            return
        self.tell(ev.Digested(*who, "equal", "the end"))
        self.tell(ev.AtBarrier(*who, is_main=True))
        await self._released.wait()
        self.tell(ev.Ended(*who, 0, time.time(), {}))


class Node(Host):
    """Its files are real. Its cards, ports and usage are made up, and it has no janitor."""

    holders: Sequence[str] = ()  # of every card

    def __init__(self, scratch: Path, offer: Offer, ranks: int, program: Program) -> None:
        self.scratch, self.offer, self.claims = scratch, offer, Claims()
        self._private_folders = defaultdict(PrivateFolder)
        self._environment = {f"VARIABLE_{index}": f"value {index} of {offer.host}" for index in range(60)}
        self.is_cut_off = self.is_dead = False
        self.cards = list(range(CARDS))
        self.all_reduce_seconds: float | None = 0.1  # None if it fails
        self.agent = Agent(self)
        self.ranks = [Rank(self, program) for _ in range(ranks)]
        for local_rank, rank in enumerate(self.ranks):
            self.agent.actors.add(local_rank, rank)

    def serve(self, request: rq.HostRequest[R]) -> object:
        match request:
            case rq.Describe():
                return request.reply(replace(self._facts(), host=self.offer.host))
            case rq.SurveyCards():
                return request.reply(
                    [
                        bare_card(card, card) | {"chip": "910B", "holders": list(self.holders)}
                        for card in self.cards
                    ]
                )
            case rq.FindCardAddresses(physical_ids=cards):
                return request.reply({card: f"10.{card + 1}.{self.offer.address[5:]}" for card in cards})
            case rq.ClaimCards():
                return request.reply({})
            case rq.ClaimPorts():
                return request.reply(True)
            case rq.EnsureStandby():
                return request.reply((None, ""))
        return super().serve(request)

    async def run(self, request: rq.RunCommand) -> str:
        await asyncio.sleep(1)
        return (
            "no link" if self.all_reduce_seconds is None else f"{ALL_REDUCE_TIMED}{self.all_reduce_seconds}"
        )

    def meters(self, device: str, env: Mapping[str, str]) -> tuple[Meter, Meter]:
        return (
            lambda pids: {pid: ev.Usage(cpu_percent=99, memory_bytes=1 << 30) for pid in pids},
            lambda cards: {card: ev.Usage(card_percent=99, card_memory_bytes=1 << 35) for card in cards},
        )

    def leave(self) -> None:
        self.is_dead = True
        for rank in self.ranks:
            rank.kill()

    def close(self) -> None:
        shutil.rmtree(self.scratch)


class Job(InProcessCluster):
    """A run on as many nodes of eight cards as its spec names, and on `spare` ones."""

    def __init__(self, folder: Path, spec: Mapping[str, Any], program: Program, spare: int = 0) -> None:
        (folder / "code").mkdir(parents=True)
        (file := folder / "code/job.yaml").write_text(text := str({"run": "python train.py", **spec}))
        self.spec = load_spec(file, [])
        addresses = (
            f"10.0.{n // 200}.{n % 200 + 1}" for n in range((self.spec.resources.nodes or 1) + spare)
        )
        resources = {"CPU": 192, "NPU": CARDS}
        super().__init__(Target(), [Offer(at, f"host-{n}", at, resources) for n, at in enumerate(addresses)])
        self.writer = RunWriter.create(self.spec.name, text, [], folder / "run")
        self.run, self._folder, self._program = self.writer.run, folder, program
        self.live: dict[str, Node] = {}  # by host

    async def drive(self, takes_over: bool = False) -> dict[str, Any]:
        """To its end. Returns the last status."""
        await Driver(self.spec, self.writer, self, takes_over).run()
        self.writer.close()
        return self.run.status()

    async def offers(self, seek_lost_nodes: bool = False) -> list[Offer]:
        return [one for one in self.nodes if one.host not in self.live or not self.live[one.host].is_cut_off]

    def make_agent(self, offer: Offer, ranks: int) -> Agent:
        scratch = Path(tempfile.mkdtemp(dir=self._folder))
        self.live[offer.host] = Node(scratch, offer, ranks, self._program)
        return self.live[offer.host].agent

    async def carry(self, offer: Offer, agent: Agent, request: Request[Any]) -> Any:
        node = self.live[offer.host]
        reply = None if node.is_cut_off or node.is_dead else await super().carry(offer, agent, request)
        if node.is_cut_off:
            await asyncio.Future()
        if node.is_dead:
            raise ConnectionError
        return reply
