"""What runs in a rank's actor. It supervises that rank; the node's first also supervises the scheduler."""

import asyncio
import contextlib
import os
import shutil
import socket
from collections.abc import Callable
from pathlib import Path
from typing import cast

from ranklaunch import files
from ranklaunch.agent.checkpoints.watch import CheckpointWatch
from ranklaunch.agent.ranks import stacks
from ranklaunch.agent.ranks.link import BEAT_SECONDS, SOCKET_NAME, Beat, Link, short_path
from ranklaunch.agent.ranks.supervision import Supervision
from ranklaunch.agent.warm_start.standby import warm_start
from ranklaunch.wire import requests as rq
from ranklaunch.wire.events import Event
from ranklaunch.wire.messages import R, Request


class Supervisor:
    def __init__(self, tell: Callable[[Event], None], has_room: asyncio.Event | None = None) -> None:
        self._tell, self._has_room = tell, has_room
        self._running: dict[int, Supervision] = {}  # by rank
        self._may_read = asyncio.Event()
        self._may_read.set()

    async def ask(self, request: Request[R]) -> R:
        return cast(R, await self._serve(request))

    async def _serve(self, request: Request[R]) -> object:
        ranks = {rank: running for rank, running in self._running.items() if rank >= 0}
        match request:
            case rq.StartProcess(order):
                watch = None
                if order.watch:  # its first scan may be long
                    watch = await asyncio.to_thread(
                        CheckpointWatch, order.watch, order.from_step, order.env.get("LAUNCH_CHECKPOINT")
                    )
                warm = await warm_start(order)
                self._running[order.rank] = Supervision(
                    order, self._tell, watch, warm, self._has_room, self._may_read
                )
            case rq.Hold():
                return request.reply(max((running.channel.hold() for running in ranks.values()), default=0))
            case rq.StopAt(call, with_sigterm):
                for running in ranks.values():
                    running.channel.stop_at(call)
                    if with_sigterm:
                        await running.terminate()
            case rq.SaveAt(step, in_run_folder):
                for running in ranks.values():
                    with contextlib.suppress(OSError):  # the attempt has just ended, or the disk is full
                        running.channel.order_save(step, in_run_folder)
            case rq.Release(released):
                for rank in ranks.keys() & released:
                    ranks[rank].release()
            case rq.DebugLine() if request.rank in ranks:
                ranks[request.rank].channel.give_debug_line(request.line)
            case rq.HoldOutput(is_held):
                (self._may_read.clear if is_held else self._may_read.set)()
            case rq.TakeStacks():
                live = ((rank, one.pid, one.channel) for rank, one in ranks.items() if not one.process.gone)
                return request.reply({rank: await stacks.stack_of(pid, at) for rank, pid, at in live if pid})
            case rq.EndAttempt():
                self._may_read.set()
                await asyncio.gather(*(running.kill() for running in self._running.values()))
            case rq.ForgetAttempt():
                while self._running:
                    folder = self._running.popitem()[1].channel.folder
                    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
        return None


async def join(scratch: Path, local_rank: int) -> asyncio.Future[None]:
    """Connect to the node's agent. What is returned ends when the agent is gone."""

    async def beat() -> None:
        hashed = 0
        while not (await asyncio.wait([link.closed], timeout=BEAT_SECONDS))[0]:
            link.send(Beat(local_rank, os.getpid(), hashed != files.blocks_hashed))
            hashed = files.blocks_hashed

    link, connection = Link(), socket.socket(socket.AF_UNIX)
    link.server = Supervisor(link.send, link.has_room)
    with short_path(scratch / SOCKET_NAME) as address:
        connection.connect(address)
    await asyncio.get_running_loop().create_connection(lambda: link, sock=connection)
    link.send(Beat(local_rank, os.getpid()))
    return asyncio.ensure_future(beat())
