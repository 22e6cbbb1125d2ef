"""What a restart waits for."""

import asyncio
import time

import pytest
from test_driver import crash, kill_its_agent, of_kind, training

from simulation import made_up


@pytest.mark.parametrize("fault", [crash, kill_its_agent])
@pytest.mark.parametrize("seconds", [0, 20])
def test_the_next_attempt_starts_once_the_cards_are_free(drive, monkeypatch, fault, seconds):
    async def fail_and_hold_the_cards(rank):
        drive.failed_at = time.time()
        monkeypatch.setattr(made_up.Node, "holders", holders := ["pid 1001 (python)"])
        asyncio.get_running_loop().call_later(seconds, holders.clear)
        await fault(rank)

    status = drive(
        training(fail_and_hold_the_cards), resources={"nodes": 2, "ranks_per_node": 2}, retry={"max": 1}
    )
    assert status["state"] == "succeeded"
    assert seconds <= of_kind(drive.run, "attempt")[1]["time"] - drive.failed_at < seconds + 5  # simulated


@pytest.mark.parametrize(("limit", "saved"), [("1s", 5), ("30s", 7)])
def test_timeouts_failure_lets_the_survivors_save(drive, limit, saved):
    async def program(rank):
        for step in range(1, 8):
            await rank.step(step)
            if (rank.number, step) == (0, 5):
                rank.save(step)
        if rank.number != 3:
            await asyncio.sleep(10)
        if rank.number == 0:
            rank.save(7)
        await crash(rank)

    status = drive(program, timeouts={"failure": limit})
    assert (status["cause"]["rank"], status["checkpoints"][-1]["step"]) == (3, saved)


def test_a_queued_jobs_wait_for_its_cards_is_not_its_time(drive, monkeypatch):
    async def program(rank):
        await rank.step(1)

    survey = made_up.Node.serve

    def serve(node, request):
        drive.began = getattr(drive, "began", time.time())
        node.holders = ["pid 1001 (python)"] * (time.time() < drive.began + 300)
        return survey(node, request)

    monkeypatch.setattr(made_up.Node, "serve", serve)
    status = drive(program, queue=True, timeouts={"total": "1m"})
    assert status["state"] == "succeeded" and status["ended"] > drive.began + 300
    assert status["goodput"]["startup_seconds"] < 10
