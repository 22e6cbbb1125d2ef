"""One node without Ray: its plan, its standby, and ranks under real supervision."""

import asyncio
import os
import shutil
import sys

import psutil

from ranklaunch.agent.ranks.supervision import Supervision
from ranklaunch.agent.warm_start import standby
from ranklaunch.cluster.bundle import unpack_code
from ranklaunch.plan import environment
from ranklaunch.plan.binding import Node, bind
from ranklaunch.plan.warm_start import standby_order
from ranklaunch.spec.model import JobSpec
from ranklaunch.wire import events as ev
from ranklaunch.wire.orders import ProcessOrder


class Machine:
    """One node with its standby, as the driver would plan it."""

    def __init__(self, folder, files, run="python train.py", device="cpu", cpus=((), ()), **fields):
        self.work, self.scratch = folder / "work", folder / ("deep" * 30)
        for name, text in files.items():
            (self.work / name).parent.mkdir(parents=True, exist_ok=True)
            (self.work / name).write_text(text)
        unpack_code(self.scratch)
        self.spec = JobSpec(run=run, workdir=str(self.work), **fields)
        env, python = {"PATH": os.defpath}, sys.executable
        node = Node(
            "h", "::1", 2, [0], env, python, os.path.dirname(python), str(self.work), str(self.scratch)
        )
        self.port = 9
        self.plan = bind(self.spec, "cpu", [node])
        self.order = standby_order(self.spec, "cpu", node, [], [])
        if device != "cpu":
            self.order["spares"] = standby_order(self.spec, device, node, [], cpus)["spares"]
        self.cpus = cpus
        self.standby = standby.Standby(self.scratch)
        self.address = self.order and self.standby.ensure(self.order)[0]
        self.owned = self.order and psutil.Process(self.standby._process.pid)

    async def start(self, rank=1, warm=True):
        launch = environment.rank_launch(
            self.spec, self.plan, self.plan.ranks[rank], environment.Attempt(1, [self.port])
        )
        address, self.events = self.address if warm else None, []
        order = ProcessOrder(
            1, rank, launch.argv, launch.env, str(self.work), {}, rank, address, self.cpus[rank]
        )
        return Supervision(order, self.events.append, warm=await standby.warm_start(order))

    def run(self, rank=1, warm=True):
        async def to_the_end():
            running = await self.start(rank, warm)
            await running.finished
            shutil.rmtree(running.channel.folder)
            chunks = [event for event in self.events if isinstance(event, ev.Output)]
            streams = (
                b"".join(c.data for c in chunks if c.stream == name).decode() for name in ("stdout", "stderr")
            )
            return self.events[-1], *streams, running.process.why_plain

        return asyncio.run(asyncio.wait_for(to_the_end(), 120))
