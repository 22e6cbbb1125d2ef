"""A supervisor with real processes and the real start-up hook, without Ray."""

import asyncio
import os
import shutil
import sys
import threading

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from one_rank import Rank, of_kind, run_python

from ranklaunch.agent.checkpoints.watch import CheckpointWatch
from ranklaunch.agent.host.claims import Claims
from ranklaunch.agent.output import spool
from ranklaunch.agent.output.spool import Spool
from ranklaunch.agent.output.stream import OutputStream
from ranklaunch.agent.ranks import memory, stacks
from ranklaunch.wire import events as ev
from ranklaunch.wire.orders import WatchOrder
from ranklaunch_worker import protocol


def test_a_metric_past_the_limits_is_dropped_with_a_note(tmp_path):
    program = "import ranklaunch_worker as job; job.report(1, loss=2, **{'x' * 251: 3})"
    events, _ = run_python(tmp_path, program)
    assert [point[2] for event in of_kind(events, ev.Metrics) for point in event.points] == [{"loss": 2}]
    assert "250 characters" in of_kind(events, ev.Remark)[0].text


@pytest.mark.parametrize(
    ("program", "code", "message"),
    [
        ("raise SystemExit(3)", 3, ""),
        ("import sys; sys.exit('no data')", 1, "no data"),
        ("exit(4)", 4, ""),
        ("import sys; sys.excepthook = lambda *_: None; 1 / 0", 1, "ZeroDivisionError: division by zero"),
        ("{}['k']", 1, "KeyError: 'k'"),
    ],
)
def test_the_hook_reports_how_a_script_fails(tmp_path, program, code, message):
    events, _ = run_python(tmp_path, program)
    [ending] = of_kind(events, ev.Ended)
    assert (ending.code, ending.error["code"], ending.error["message"]) == (code, code, message)


def test_a_command_line_program_that_replaces_its_arguments_keeps_its_traceback(tmp_path):
    events, _ = run_python(tmp_path, "import sys; sys.argv[:] = ['train.py']; 1 / 0")
    assert 'File "<string>", line 1' in of_kind(events, ev.Ended)[0].error["traceback"]


@pytest.mark.parametrize(
    "program",
    [
        "import sys\ntry: sys.exit(3)\nexcept SystemExit as e: assert e.code == 3 and type(e) is SystemExit",
        "import subprocess, sys; subprocess.run([sys.executable, '-c', '1 / 0'])",
        "import sys, threading; t = threading.Thread(target=sys.exit, args=[5]); t.start(); t.join()",
        "import multiprocessing as m, sys; p = m.Process(target=sys.exit, args=[5]); p.start(); p.join(); "
        "assert p.exitcode == 5",
        "import sys\ntry: 1 / 0\nexcept Exception: sys.excepthook(*sys.exc_info())",
        "import sys\ndef test():\n try: 1 / 0\n except Exception as e: sys.last_value = e\ntest()",
        "import _thread\ntry: _thread.exit()\nexcept SystemExit: pass",
        "import sys; assert 'random' not in sys.modules; print('step: 1 loss: \\u0131nf')",
    ],
    ids=["caught", "helper", "thread", "fork", "logged", "test runner", "raised by C", "odd line"],
)
def test_what_a_script_survives_is_no_failure(tmp_path, program):
    events, _ = run_python(tmp_path, program)
    assert [event.code for event in events if isinstance(event, ev.Ended)] == [0]


def test_only_a_checkpoint_whose_block_ended_well_is_offered(tmp_path):
    program = """
import contextlib, ranklaunch_worker as job
for step in (1, 2):
    with contextlib.suppress(KeyError), job.checkpoint(step) as folder:
        (folder / "weights").write_text("x")
        if step == 1: raise KeyError
"""
    events, _ = run_python(tmp_path, program)
    assert [(offer.step, offer.files[0]["size"]) for offer in of_kind(events, ev.CheckpointStaged)] == [
        (2, 1)
    ]


def test_a_checkpoint_holds_what_its_links_lead_to_and_names_what_it_cannot_hold(tmp_path):
    program = """
import os, pathlib, ranklaunch_worker as job
os.makedirs("vocabulary/zh"); pathlib.Path("vocabulary/zh/words").write_text("x")
with job.checkpoint(1) as folder:
    for name, target in {"tokens": os.path.abspath("vocabulary"), "broken": "absent", "up": ".."}.items():
        (folder / name).symlink_to(target)
"""
    [offer] = of_kind(run_python(tmp_path, program)[0], ev.CheckpointStaged)
    assert ([file["name"] for file in offer.files], offer.left_out) == (
        ["tokens/zh/words"],
        ["broken", "up"],
    )


def test_an_image_that_the_node_cannot_write_costs_only_itself(tmp_path):
    program = """
import resource, signal, numpy, ranklaunch_worker as job
signal.signal(signal.SIGXFSZ, signal.SIG_IGN); resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
job.report_image(3, "noise", numpy.random.rand(200, 200))
"""
    events, _ = run_python(tmp_path, program)
    assert "File too large" in of_kind(events, ev.ImageLost)[0].reason
    assert of_kind(events, ev.Ended)[0].code == 0


def test_a_framework_that_the_hook_does_not_fit_is_told_and_still_runs(tmp_path):
    (tmp_path / "paddle/distributed").mkdir(parents=True)
    for name in ("__init__.py", "distributed/parallel.py"):
        (tmp_path / "paddle" / name).touch()
    events, output = run_python(tmp_path, "import paddle.distributed.parallel; print('ran')")
    [told] = of_kind(events, ev.Diagnostic)
    assert "watching paddle.distributed.parallel: AttributeError" in told.text and output == b"ran\n"


def test_a_fault_in_the_supervisor_is_told_as_its_own(tmp_path):
    program = "import ranklaunch_worker.session as session, time; session.send('metrics'); time.sleep(3600)"

    async def run():
        return await Rank(tmp_path, [sys.executable, "-c", program]).until(ev.SupervisionFailed)

    assert asyncio.run(asyncio.wait_for(run(), 60)).text == "KeyError('values')"


def test_a_watched_file_is_offered_at_its_step_though_the_rank_is_killed(tmp_path):
    program = """
import pathlib, time
pathlib.Path("net-2_10.ckpt").write_text("weights")
print("epoch: 2 step: 10, loss is 1", flush=True)
time.sleep(60)
"""

    async def run():
        rank = Rank(
            tmp_path, [sys.executable, "-c", program], CheckpointWatch(WatchOrder(str(tmp_path), "*.ckpt"))
        )
        await rank.until(ev.Metrics)
        await rank.supervision.kill()
        return await rank.until(ev.CheckpointStaged), await rank.until(ev.WatchEnded)

    offer, watched = asyncio.run(asyncio.wait_for(run(), 60))
    assert (offer.step, [file["size"] for file in offer.files], watched.matched) == (20, [7], True)


def test_a_sigkill_is_told_from_the_kernels_for_memory(tmp_path, monkeypatch):
    for counts, is_oom in (([4, 4], False), ([4, 5], True)):
        monkeypatch.setattr(memory, "oom_kills", iter(counts).__next__)
        events, _ = run_python(tmp_path / str(is_oom), "import os; os.kill(os.getpid(), 9)")
        assert [(ending.code, ending.oom) for ending in of_kind(events, ev.Ended)] == [(-9, is_oom)]


def test_reopening_an_output_stream_loses_nothing(tmp_path):
    _, output = run_python(
        tmp_path, "for word in 'ab': print(word, file=open('/dev/stderr', 'w'), flush=True)"
    )
    assert output == b"a\nb\n"


@pytest.mark.parametrize("has_py_spy", [True, False])
def test_a_blocked_process_behind_a_shell_gives_its_stack_and_is_killed_with_its_daemons(
    tmp_path, monkeypatch, has_py_spy
):
    if not has_py_spy:
        monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    program = "import time, ranklaunch_worker as job\ndef stuck(): job.report(1); time.sleep(3600)\nstuck()"

    async def run():
        rank = Rank(
            tmp_path,
            ["sh", "-c", '(setsid sleep 3600 & echo $!); "$0" -c "$1"; true', sys.executable, program],
        )
        await rank.until(ev.Metrics)
        stack = await stacks.stack_of(rank.supervision.pid, rank.supervision.channel)
        await rank.supervision.kill()
        return stack, int(await rank.output())

    stack, daemon = asyncio.run(run())
    assert [frame.split()[0] for frame in stack.frames] == ["stuck", "<module>"]
    assert not psutil.pid_exists(daemon)


@pytest.mark.parametrize("wrapper", ['"$0" -c "$1"; true', '"$0" -c "$1" | cat'])
def test_a_script_behind_a_shell_gets_its_time_to_save(tmp_path, wrapper):
    program = """
import signal, sys, time, ranklaunch_worker as job
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1.5), print("saved"), sys.exit()))
job.report(1); time.sleep(3600)
"""

    async def run():
        rank = Rank(tmp_path, ["sh", "-c", wrapper, sys.executable, program])
        await rank.until(ev.Metrics)
        await rank.supervision.terminate()
        await rank.until(ev.Ended)
        return await rank.output()

    assert asyncio.run(run()) == b"saved\n"


def test_what_a_command_left_in_the_background_is_named(tmp_path):
    events, _ = run_python(tmp_path, "import os; os.system('sleep 3600 &')")
    assert [event.commands for event in of_kind(events, ev.LeftBehind)] == [["sleep 3600"]]


def test_ranks_at_any_pace_stop_at_one_call(tmp_path):
    channels = [protocol.Channel(tmp_path / str(rank)) for rank in range(4)]
    stopped_at = {}

    def train(rank):
        call = 1
        while not channels[rank].stops_at(call):
            call += 1
            threading.Event().wait(0.001 * rank)
        stopped_at[rank] = call

    threads = [threading.Thread(target=train, args=[rank]) for rank in range(4)]
    for channel, thread in zip(channels, threads, strict=True):
        channel.create()
        thread.start()
    agreed = max(channel.hold() for channel in channels) + 1
    for channel in channels:
        channel.stop_at(agreed)
    for thread in threads:
        thread.join()
    assert stopped_at == dict.fromkeys(range(4), agreed)


def test_a_spool_keeps_its_order_through_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 100)
    monkeypatch.setattr(spool, "BATCH_BYTES", 150)

    def run():
        queue, taken = Spool(tmp_path / "spool"), []
        for number in range(300):
            queue.put((number, b"x" * 30))
            if number % 7 == 0:
                taken += queue.take()
        assert (tmp_path / "spool").stat().st_size
        while len(taken) < 300:
            taken += queue.take()
        return [number for number, _ in taken]

    assert run() == list(range(300))
    assert (tmp_path / "spool").stat().st_size == 0


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([b"s3c", b"r3t", b"s3cr3t", b"s", b"\xff\n"])), st.integers(1, 9))
def test_a_secret_is_masked_wherever_the_chunks_break(pieces, size):
    data, stream = b"".join(pieces), OutputStream({"s3cr3t": "<K>"})
    chunks = [stream.mask(data[at : at + size], last=False) for at in range(0, len(data), size)]
    assert b"".join(chunks) + stream.mask(b"", last=True) == data.replace(b"s3cr3t", b"<K>")


def test_cards_are_claimed_all_or_none():
    device, first, second = f"test-{os.getpid()}", Claims(), Claims()
    assert first.take_cards(device, ["1", "2"]) == {}
    assert list(second.take_cards(device, ["0", "1"])) == ["1"]
    assert first.take_cards(device, ["0"]) == {}
    first.release_all()
    assert second.take_cards(device, ["0", "1"]) == {}
    second.release_all()
