"""The real driver, agents and store with made-up ranks, in simulated time."""

import asyncio
import json
from pathlib import Path
from unittest import mock

import pytest

from ranklaunch.driver.polling import SILENCE_SECONDS
from ranklaunch.store.run import RunFolder
from ranklaunch.wire import events as ev
from ranklaunch.wire import requests as rq
from simulation.clock import run_in_no_time
from simulation.made_up import Job

STEPS = 12


def training(at_step_7=None, steps=STEPS):
    """It saves every fifth step. In the first attempt, the last rank meets `at_step_7`."""

    async def program(rank):
        for step in range(rank.saved_step() + 1, steps + 1):
            await rank.step(step)
            if at_step_7 and (rank.attempt, rank.number, step) == (1, 3, 7):
                await at_step_7(rank)
            is_stopping = rank.should_stop()
            if rank.number == 0 and (step % 5 == 0 or is_stopping):
                rank.save(step)
            if is_stopping:
                return

    return program


def of_kind(run, kind):
    return [event for event in run.events() if event["kind"] == kind]


def steps_of(run, rank):
    return [(p["attempt"], p["step"]) for p in run.metrics() if (p["rank"], p["name"]) == (rank, "loss")]


def test_a_job_stores_every_step_line_checkpoint_and_usage(drive):
    status = drive(training())
    assert (status["state"], status["replicas"], status["attempts"]) == ("succeeded", "identical", 1)
    assert [row["host"] for row in status["ranks"]] == ["host-0", "host-0", "host-1", "host-1"]
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [5, 10]
    assert steps_of(drive.run, 3) == [(1, step) for step in range(1, STEPS + 1)]
    assert (drive.run.logs / "attempt-1/rank-3.stdout").read_text().count("is done\n") == STEPS


def test_the_usage_of_each_rank_reaches_the_status_while_it_runs(drive):
    async def look(rank):
        drive.row = drive.run.stored_status()["ranks"][3]

    drive(training(look))
    assert (drive.row["cpu_percent"], drive.row["card_memory_bytes"]) == (99, 1 << 35)


def test_a_rank_that_shows_no_step_is_training_once_another_is(drive):
    async def program(rank):
        rank.tell(ev.EnteredPhase(*rank.who, ev.Phase.PREPARING))
        await asyncio.sleep(2)
        await (rank.step(1) if rank.number == 0 else asyncio.sleep(1))
        await asyncio.sleep(3)
        if rank.number == 0:
            drive.rows = drive.run.stored_status()["ranks"]
        await asyncio.sleep(3)

    drive(program)
    assert [(row["phase"], row["step"]) for row in drive.rows] == [("training", 1), *[("training", None)] * 3]


async def crash(rank):
    raise ValueError("bad label")


async def hang(rank):
    rank.stack = ["read (train.py:1)"]
    await asyncio.Future()


async def lose_its_actor(rank):
    rank.node.agent.actors.lose(1)
    rank.kill()


async def kill_its_agent(rank):
    rank.node.leave()


async def cut_its_link(rank):
    rank.node.is_cut_off = True


@pytest.mark.parametrize(
    ("fault", "kind", "rank", "words", "host"),
    [
        (crash, "exception", 3, "bad label", "host-1"),
        (hang, "hang", 3, "the others wait for it", "host-1"),
        (lose_its_actor, "actor_lost", 3, "its supervising actor on host-1 died", "host-1"),
        (kill_its_agent, "actor_lost", None, "the agent on host-1 died", "host-1"),
        (cut_its_link, "node_lost", 2, "host-1 (10.0.0.2) is lost: it fell silent", "host-2"),
    ],
)
def test_a_fault_is_named_and_the_job_goes_on_from_its_checkpoint(drive, fault, kind, rank, words, host):
    limit = 3 if fault is hang else 60
    status = drive(training(fault, 30), 1, retry={"max": 1, "node_losses": 1}, timeouts={"step": limit})
    [restart] = of_kind(drive.run, "restart")
    assert (restart["cause"]["kind"], restart["cause"]["rank"]) == (kind, rank)
    assert words in restart["cause"]["message"]
    assert (status["state"], status["ranks"][3]["host"]) == ("succeeded", host)
    from_step = of_kind(drive.run, "attempt")[1]["from_step"]
    assert from_step == max(
        e["step"] for e in of_kind(drive.run, "checkpoint") if e["time"] <= restart["time"]
    )
    assert [step for attempt, step in steps_of(drive.run, 3) if attempt == 2] == [*range(from_step + 1, 31)]


def test_a_cut_off_agent_ends_its_ranks_and_without_another_node_the_job_fails(drive):
    status = drive(training(cut_its_link, 99), retry={"node_losses": 1}, timeouts={"placement": 20})
    assert status["cause"]["kind"] == "node_lost" and "for a replacement node" in status["cause"]["message"]
    assert drive.job.live["host-1"].is_dead


def test_a_link_that_is_back_in_time_loses_nothing(drive):
    async def hiccup(rank):
        answer = rank.node.agent.answer

        async def late_answer(request):
            del rank.node.agent.answer
            await asyncio.sleep(SILENCE_SECONDS - 2)
            return await answer(request)

        rank.node.agent.answer = late_answer

    assert drive(training(hiccup, 20))["attempts"] == 1
    assert steps_of(drive.run, 2) == [(1, step) for step in range(1, 21)]


def test_a_stop_ends_all_ranks_at_one_step_and_saves_it(drive):
    async def stop(rank):
        drive.run.request("stop")

    status = drive(training(stop))
    assert (status["state"], status["exit_code"]) == ("stopped", 143)
    assert [row["step"] for row in status["ranks"]] == [status["checkpoints"][-1]["step"]] * 4 == [8] * 4


def test_a_stop_while_it_waits_for_a_node_ends_it(drive):
    async def cut_and_stop(rank):
        rank.node.is_cut_off = True
        asyncio.get_running_loop().call_later(30, drive.run.request, "stop")

    status = drive(training(cut_and_stop, 99), retry={"node_losses": 1})
    assert (status["state"], status["attempts"]) == ("stopped", 2)


def test_late_events_of_an_earlier_attempt_change_nothing(drive):
    async def program(rank):
        if (rank.attempt, rank.number) == (2, 3):
            rank.tell(ev.Metrics(1, 3, [(0.0, 999, {"loss": 0.0})]))
            rank.tell(ev.Ended(1, 3, 9, 0.0, {}))
            rank.tell(ev.CheckpointStaged(1, 3, 999, "/absent", []))
            rank.tell(ev.Output(1, 3, "stdout", 0.0, b"last words\n"))
        await training(crash)(rank)

    status = drive(program, retry={"max": 1})
    assert (status["state"], status["attempts"], status["furthest_step"]) == ("succeeded", 2, STEPS)
    assert (drive.run.logs / "attempt-1/rank-3.stdout").read_text().endswith("last words\n")
    assert "the agent on host-1: too late: Ended(attempt=1" in drive.run.diagnostic_log.read_text()


def test_an_actor_that_is_lost_between_attempts_is_replaced(drive):
    async def crash_and_lose(rank):
        if rank.attempt == 1:
            asyncio.get_running_loop().call_later(5, rank.node.agent.actors.lose, 0)
        raise ValueError

    async def program(rank):
        await (crash_and_lose if rank.attempt == 1 else training())(rank)

    status = drive(program, retry={"max": 1, "backoff": 10})
    assert (status["state"], status["attempts"]) == ("succeeded", 2)


def test_a_fault_in_an_agent_is_ours_and_its_traceback_is_in_the_diagnostic_log(drive):
    async def break_it(rank):
        serve = rank.node.serve
        rank.node.serve = lambda request: {}["bug"] if isinstance(request, rq.ListOutputs) else serve(request)

    cause = drive(training(break_it))["cause"]
    assert cause["kind"] == "internal" and str(drive.run.diagnostic_log) in cause["advice"]
    assert "\n" not in cause["message"] and "KeyError: 'bug'" in drive.run.diagnostic_log.read_text()


def test_the_stacks_of_a_node_that_does_not_answer_count_as_suspended(drive):
    async def freeze(rank):
        rank.node.is_cut_off = True
        drive.run.request("stacks")

    drive(training(freeze, 99))
    [file] = drive.run.path.glob("stacks/*.json")
    assert [stack["suspended"] for stack in json.loads(file.read_text())] == [False, False, True, True]


def test_the_polls_grow_with_the_nodes_and_not_with_the_ranks(tmp_path):
    def polls(ranks):
        job = Job(tmp_path / str(ranks), {"resources": {"nodes": 2, "ranks_per_node": ranks}}, program)
        carry, times = job.carry, []

        def counting(offer, agent, request):
            times.append(asyncio.get_running_loop().time() * isinstance(request, rq.Poll))
            return carry(offer, agent, request)

        job.carry = counting
        run_in_no_time(job.drive())
        return sum(5.5 < when < 15.5 for when in times)

    async def program(rank):
        for step in range(1, 20):
            await rank.step(step)

    assert polls(1) == polls(8) == 2 * 10


def test_a_folder_that_two_disks_share_and_rewrite_is_stored_with_each_nodes_own_shard(drive):
    async def program(rank):
        folder = Path(rank.order.cwd, "out/last")
        folder.mkdir(parents=True, exist_ok=True)
        await rank.step(10 * rank.attempt)
        (folder / f"{rank.number}.distcp").write_text("x" * rank.attempt)
        await asyncio.sleep(2)
        if rank.number == 0:
            (folder / ".metadata").write_text("x" * rank.attempt)
        await asyncio.sleep(2)
        assert rank.attempt == 2

    with mock.patch.object(RunFolder, "trained_since", lambda run: 0):  # files have the real time
        status = drive(program, retry={"max": 1}, checkpoints={"watch": "out/last"})
    for checkpoint, text in zip(status["checkpoints"], ("x", "xx"), strict=True):
        assert [path.read_text() for path in Path(checkpoint["path"]).glob("*.distcp")] == [text] * 4
