"""One rank under real supervision and the real start-up hook, without Ray."""

import asyncio
import os
import sys
import weakref

from ranklaunch.cluster.bundle import unpack_code
from ranklaunch.node.spool import Spool
from ranklaunch.node.supervision import Supervision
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
        order = {
            "attempt": 1,
            "rank": 0,
            "argv": argv,
            "env": env,
            "cwd": str(folder),
            "cpus": (),
            "secrets": {},
        }
        order |= {"patterns": [], "common_lines": True, "epochs": (None, 0)}
        self._events, self._logs = Spool(folder / "events"), Spool(folder / "logs")
        self.supervision = Supervision(order, self._events, self._logs, watch)
        self.events = []
        for spool in (self._events, self._logs):  # an actor's last as long as its process
            weakref.finalize(spool, os.close, spool._file)

    async def until(self, kind):
        while not (found := [event for event in self.events if event["kind"] == kind]):
            self.events += await self._events.take(1)
        return found[0]

    async def output(self):
        return b"".join(chunk[-1] for chunk in await self._logs.take(0.1))


def run_python(folder, program):
    return run_command(folder, [sys.executable, "-c", program])


def run_command(folder, argv):
    async def run():
        rank = Rank(folder, argv)
        await rank.until("exit")
        await rank.supervision.finished
        rank.events += await rank._events.take(0.01)
        return rank.events, await rank.output()

    return asyncio.run(asyncio.wait_for(run(), 60))


def of_kind(events, kind):
    return [event for event in events if event["kind"] == kind]
