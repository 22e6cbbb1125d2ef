"""An agent and a rank's actor in processes of their own, over their real socket and without Ray."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness import is_alive, wait_until
from ranklaunch.agent.ranks import actors
from ranklaunch.cluster.bundle import unpack_code
from ranklaunch.errors import LaunchError
from ranklaunch.wire import events as ev
from ranklaunch.wire import requests as rq
from ranklaunch.wire.orders import ProcessOrder
from ranklaunch_worker.protocol import CHANNEL_VARIABLE

ACTOR = """
import asyncio, pathlib, sys
from ranklaunch.agent.ranks.supervisor import join
async def serve(): await (await join(pathlib.Path(sys.argv[1]), 0))
asyncio.run(serve())
"""


def with_a_rank(folder, script, scenario, channel="channel"):
    async def run():
        heard = asyncio.Queue()
        node = actors.RankActors(heard.put_nowait)
        await node.listen(folder)
        actor = await asyncio.create_subprocess_exec(sys.executable, "-c", ACTOR, folder)

        async def until(kind):
            while not isinstance(event := await heard.get(), kind):
                pass
            return event

        env = {"PATH": os.defpath, CHANNEL_VARIABLE: str(folder / channel)}
        try:
            await node.start(ProcessOrder(1, 5, ["sh", "-c", script], env, str(folder), {}))
            return await scenario(node, actor, until)
        finally:
            if psutil.pid_exists(actor.pid) and actor.returncode is None:
                actor.kill()
            await actor.wait()

    return asyncio.run(asyncio.wait_for(run(), 120))


def test_output_larger_than_the_sockets_buffers_arrives_whole_from_a_deep_folder(tmp_path):
    async def scenario(node, actor, until):
        size = 0
        while isinstance(event := await until((ev.Output, ev.Ended)), ev.Output):
            size += len(event.data)
        return size, event.rank, event.code

    (deep := tmp_path / ("deep" * 40)).mkdir()
    assert with_a_rank(deep, "head -c 20000000 /dev/zero; exit 3", scenario) == (20_000_000, 5, 3)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_actor_is_told_its_rank_ends_and_no_request_waits_for_it(
    tmp_path, monkeypatch, number
):
    async def scenario(node, actor, until):
        rank = psutil.Process((await until(ev.Running)).pid)
        actor.send_signal(number)
        monkeypatch.setattr(actors, "SILENCE_SECONDS", 0 if number == signal.SIGSTOP else 60)
        assert await node.ask_all(rq.Hold()) == []
        return rank, await until(ev.ActorLost)

    rank, lost = with_a_rank(tmp_path, "sleep 3600", scenario)
    assert lost == ev.ActorLost(0, fell_silent=number == signal.SIGSTOP)
    wait_until(lambda: not is_alive(rank), "its guard has ended the rank")


def test_an_error_in_the_actor_reaches_the_agent(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LaunchError, match="Not a directory"):
        with_a_rank(tmp_path, "true", None, channel="file/channel")


def test_the_code_that_is_sent_to_nodes_imports_nothing_else_of_ours(tmp_path):
    unpack_code(tmp_path)
    modules = "ranklaunch.agent.agent, ranklaunch.agent.ranks.supervisor, ranklaunch.cluster.ray_host"
    path = [str(tmp_path / "code"), str(tmp_path / "lib"), str(Path(psutil.__file__).parents[1])]
    subprocess.run(
        [sys.executable, "-I", "-S", "-c", f"import sys; sys.path += {path}; import {modules}"], check=True
    )
