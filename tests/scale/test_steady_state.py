"""What a job that only trains costs: answers to polls, and writes of the status."""

import asyncio
from unittest import mock

from benchmarks.simulation import Simulation

from ranklaunch.node import spool
from ranklaunch.node.spool import Spool


def metrics(step, rank=0):
    return {"kind": "metrics", "rank": rank, "points": [(0.0, step, {"loss": 1.0})]}


def answer_after_another(folder, routine, last):
    """The answer that follows one just given. It must wait during `routine`, and leave with `last`."""

    async def run():
        queue = Spool(folder / "spool")
        queue.put(routine[0])
        assert await queue.take(1e9) == routine[:1]
        answer = asyncio.ensure_future(queue.take(1e9))
        for record in routine[1:]:
            queue.put(record)
            assert not (await asyncio.wait([answer], timeout=0.01))[0]
        queue.put(last)
        return await answer

    with mock.patch.object(spool, "GATHER_SECONDS", 1e12):
        return asyncio.run(asyncio.wait_for(run(), 60))


def test_steps_gather_into_one_event_until_other_news_comes(tmp_path):
    exit_ = {"kind": "exit", "rank": 0}
    answer = answer_after_another(tmp_path, [metrics(1), metrics(2), metrics(3), metrics(3, rank=1)], exit_)
    both = metrics(2) | {"points": metrics(2)["points"] + metrics(3)["points"]}
    assert answer == [both, metrics(3, rank=1), exit_]


def test_output_gathers_until_it_fills_an_answer_or_the_attempt_ends(tmp_path):
    line, flood = (1, 0, "stdout", 0.0, b"line\n"), (1, 0, "stdout", 0.0, bytes(spool.BATCH_BYTES))
    assert answer_after_another(tmp_path, [line] * 3, flood) == [line, line, flood]
    assert answer_after_another(tmp_path, [line] * 3, "drained") == [line, line, "drained"]


def test_what_has_gathered_leaves_by_itself(tmp_path):
    async def run():
        queue = Spool(tmp_path / "spool")
        for step in (1, 2):
            queue.put(metrics(step))
            assert await queue.take(1e9) == [metrics(step)]

    asyncio.run(asyncio.wait_for(run(), 60))


def test_steps_rewrite_the_status_less_often_than_a_change_of_phase(tmp_path):
    job = Simulation(tmp_path / "job", 8)
    job.start()
    job.train(1)
    recorder, now = job.recorder, 1e10
    recorder.flush(now)
    recorder.add_metrics(1, 0, [(now, 2, {"loss": 1.0})])
    recorder.update(epochs=recorder.status["epochs"])
    recorder.flush(now + 0.1)
    assert job.run.stored_status()["step"] == 1
    recorder.flush(now + 0.5)
    assert job.run.stored_status()["step"] == 2
    recorder.rank_entered(0, "saving")
    recorder.flush(now + 0.6)
    assert job.run.stored_status()["phase"] == "saving"
    job.finish()
