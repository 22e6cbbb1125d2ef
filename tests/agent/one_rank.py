"""One rank under real supervision and the real start-up hook, without Ray."""

import asyncio
import os
import sys

from ranklaunch.agent.ranks.supervision import Supervision
from ranklaunch.cluster.bundle import unpack_code
from ranklaunch.wire import events as ev
from ranklaunch.wire.orders import ProcessOrder
from ranklaunch_worker import protocol


class Rank:
    def __init__(self, folder, argv, watch=None):
        unpack_code(folder)
        env = {
            "PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}",
            "PYTHONUNBUFFERED": "1",
            "PYTHONPATH": f"{folder}/lib",
            protocol.CHANNEL_VARIABLE: f"{folder}/channel",
        }
        self.events = []
        order = ProcessOrder(1, 0, argv, env, str(folder), {}, common_lines=True)
        self.supervision = Supervision(order, self.events.append, watch)

    async def until(self, kind, lingers=False):
        while not (found := of_kind(self.events, kind, lingers)):
            await asyncio.sleep(0.01)
        return found[0]

    async def output(self):
        return b"".join(piece.data for piece in of_kind(self.events, ev.Output))


def run_python(folder, program):
    return run_command(folder, [sys.executable, "-c", program])


def run_command(folder, argv):
    async def run():
        rank = Rank(folder, argv)
        await rank.supervision.finished
        return rank.events, await rank.output()

    return asyncio.run(asyncio.wait_for(run(), 60))


def of_kind(events, kind, lingers=False):
    return [
        event for event in events if isinstance(event, kind) and getattr(event, "lingers", False) == lingers
    ]
