"""What a job that only trains costs: answers to polls, and writes of the status."""

import asyncio
import time

import pytest

from ranklaunch.agent.output import spool
from ranklaunch.agent.output.spool import Outbox
from ranklaunch.wire import events as ev
from ranklaunch.wire.requests import HoldOutput
from simulation.clock import run_in_no_time
from simulation.made_up import Job

LINE = ev.Output(1, 0, "stdout", 0.0, b"line\n")
FLOOD = ev.Output(1, 0, "stdout", 0.0, bytes(spool.BATCH_BYTES))


def metrics(*steps, rank=0):
    return ev.Metrics(1, rank, [(0.0, step, {"loss": 1.0}) for step in steps])


def answer_to(folder, *events):
    """The first answer, and its time. The events come a tenth of a second apart."""

    async def run():
        outbox = Outbox(folder)
        for number, event in enumerate(events, 1):
            asyncio.get_running_loop().call_later(
                number / 10, *([outbox.put, event] if event else [outbox.drain])
            )
        return *await outbox.take(), round(time.monotonic(), 2)

    return run_in_no_time(run())


def test_steps_gather_into_one_event_for_each_rank_until_other_news_comes(tmp_path):
    joined = ev.Joined(1, 0)
    answer = answer_to(tmp_path, metrics(2), metrics(2, rank=1), metrics(3), joined)
    assert answer == ([metrics(2, 3), metrics(2, rank=1), joined], [], False, 0.4)


@pytest.mark.parametrize(
    ("last", "output", "is_drained", "when"),
    [(FLOOD, [LINE, FLOOD], False, 0.2), (None, [LINE], True, 0.2), (LINE, [LINE, LINE], False, 1)],
    ids=["it fills an answer", "the attempt ends", "a second has passed"],
)
def test_output_gathers_until(tmp_path, last, output, is_drained, when):
    assert answer_to(tmp_path, LINE, last) == ([], output, is_drained, when)


def test_an_event_overtakes_a_flood_and_the_end_follows_it(tmp_path):
    async def run():
        outbox = Outbox(tmp_path)
        for event in (*[FLOOD] * 5, ev.Joined(1, 0)):
            outbox.put(event)
        outbox.drain()
        return [await outbox.take() for _ in range(5)]

    answers = [(len(events), output == [FLOOD], last) for events, output, last in run_in_no_time(run())]
    assert answers == [(1, True, False), *[(0, True, False)] * 3, (0, True, True)]


def test_a_gang_without_news_rewrites_the_status_only_as_a_heartbeat(tmp_path):
    async def program(rank):
        await rank.step(1)
        await asyncio.sleep(40)

    job = Job(tmp_path, {}, program)
    job.make_agent, make_agent, times = lambda *args: without_usage(make_agent(*args)), job.make_agent, []

    def without_usage(agent):
        job.live["host-0"].meters = lambda *_: (lambda ids: {},) * 2
        return agent

    job.writer.write_status, write = (
        lambda *args: (times.append(time.monotonic()), write(*args)),
        job.writer.write_status,
    )
    run_in_no_time(job.drive())
    assert sum(10 < when < 31 for when in times) == 4


def test_ranks_wait_to_print_while_the_spool_is_full_and_nothing_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "DISK_BYTES", spool.BATCH_BYTES)
    held = []

    async def program(rank):
        serve = rank._serve
        rank._serve = lambda asked: held.append(asked.is_held) if type(asked) is HoldOutput else serve(asked)
        for _ in range(6):
            rank.tell(FLOOD)
        await asyncio.sleep(10)

    job = Job(tmp_path, {"resources": {"nodes": 1, "ranks_per_node": 1}}, program)
    assert run_in_no_time(job.drive())["state"] == "succeeded"
    assert held == [True, False]
    assert (job.run.logs / "attempt-1/rank-0.stdout").stat().st_size == 6 * spool.BATCH_BYTES
