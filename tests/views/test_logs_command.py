"""`launch logs`, and the console's folding."""

import math
import re
import signal
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from written_run import WrittenRun, launch

from harness import wait_until
from ranklaunch.store.durable import append
from ranklaunch.store.logs import LONGEST_LINE, SCHEDULER
from ranklaunch.views.console import Console
from ranklaunch.views.folding import Folder
from ranklaunch.views.logs import LogReader, Selection
from ranklaunch.views.terminal import displayed_lines

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@pytest.fixture
def run(tmp_path):
    return WrittenRun(tmp_path / "run", ranks=4)


def texts(run, *options):
    return [line.partition("] ")[2] for line in launch("logs", run.path, *options).out.split("\n")[:-1]]


@pytest.fixture
def start_logs(run):
    processes = []

    def start(*options):
        command = [sys.executable, "-m", "ranklaunch", "logs", run.path, *options]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "b a s c d e"),
        (["--rank", "0,2-3"], "a c d e"),
        (["--rank", "scheduler"], "s"),
        (["--attempt", "2"], "e"),
        (["--stream", "stderr"], "s c"),
        (["--grep", "^[ace]$", "--rank", "0"], "a e"),
    ],
)
def test_lines_are_merged_by_time_and_selected(run, options, expected):
    run.log(b"b\n", 1)
    run.log(b"a\n", 0)
    run.log(b"s\n", SCHEDULER, "stderr")
    run.log(b"c", 2, "stderr")
    run.log(b"d\n", 3)
    run.log(b"e\n", 0, attempt=2)
    run.end(attempts=2)
    assert texts(run, *options) == expected.split()


def test_each_line_has_time_rank_attempt_and_stream(run):
    run.log(b"a\nb\n", 3, "stderr")
    tag = r"09-0\d \d\d:\d\d:41\.000 \[rank 3 attempt 1 stderr\]"
    assert re.fullmatch(f"{tag} a\n{tag} b\n", launch("logs", run.path).out)


@seeded
@given(
    st.lists(st.tuples(st.integers(0, 1), st.lists(st.sampled_from(b"ab\n\n\xc3\xa9\xff")), st.booleans()))
)
def test_no_line_is_glued_or_lost_wherever_chunks_end(chunks):
    with tempfile.TemporaryDirectory() as folder:
        run = WrittenRun(Path(folder))
        follower, followed, written = LogReader(run.run, Selection()), [], [b"", b""]
        for rank, data, is_read in chunks:
            run.log(bytes(data), rank)
            written[rank] += bytes(data)
            followed += follower.new_blocks(False) if is_read else []
        run.end()
        followed += follower.new_blocks(True)
        merged = launch("logs", run.path).out.splitlines()
        for rank, data in enumerate(written):
            lines = data.decode(errors="backslashreplace").splitlines()
            assert launch("logs", run.path, "--raw", "--rank", rank).raw == data
            assert [line.partition("] ")[2] for line in merged if f"[rank {rank} " in line] == lines
            assert [x for b in followed if b.source.rank == rank for x in displayed_lines(b.data)] == lines


def test_raw_is_exact_and_keeps_an_unfinished_line_for_the_end(run):
    run.log(b"\xff\x00\x1b[2J\r\nno end")
    run.log(b"error\n", stream="stderr")
    run.end()
    assert launch("logs", run.path, "--raw", "--rank", 0).raw == b"\xff\x00\x1b[2J\r\nerror\nno end"


def test_bytes_that_a_dying_driver_did_not_index_are_read(run):
    run.log(b"one\n")
    append(run.run.logs / "attempt-1/rank-0.stdout", b"two\n")
    append(run.run.logs / "attempt-1/rank-0.stdout.index", b"torn")
    run.writer.close()
    assert texts(run) == ["one", "two"]


def test_a_progress_bar_shows_only_its_last_state(run):
    for percent in range(101):
        run.log(b"\r%d%%\x1b[K" % percent)
    run.log(b"\r\nwindows\r\n1/2\b\b\b\b\b2/2\n")
    assert texts(run) == ["100%", "windows", "2/2"]


def test_control_sequences_are_removed(run):
    run.log("\x1b[31mred\x1b[0m\x1b]0;title\x07\x1bc\x9b2J\u202e\té\x1b]8;;open\nnext\n".encode())
    assert texts(run) == ["red\té8;;open", "next"]


@seeded
@given(st.text("\x1b[]P\\\x07\x9b\x9d0;m\r\b\na"))
def test_no_control_character_survives_and_no_line_is_swallowed(text):
    lines = displayed_lines(f"{text}\n".encode())
    assert len(lines) == text.count("\n") + 1 and "".join(lines).isprintable()


def test_levels(run):
    by_level = [
        ["[DEBUG] ME(1) x"],
        ["plain", "Error rate 0.1", "[INFO] no ERROR", "I0102 03:04:05 glog"],
        ["[WARNING] ME(1) x", "a.py:1: UserWarning: x", "  warn(x)", "W0102 03:04:05 glog"],
        ["Traceback (most recent call last):", '  File "a.py"', "ValueError: x", "[CRITICAL] CORE(1)"],
    ]
    for lines in by_level:
        run.log("".join(f"{line}\n" for line in lines).encode())
    for least, level in enumerate(["debug", "info", "WARNING", "error"]):
        assert texts(run, "--level", level) == [line for lines in by_level[least:] for line in lines]


def test_follow_shows_lines_as_they_come_and_ends_with_the_run(run, start_logs):
    run.log(b"one\ntw")
    follower = start_logs("--follow")
    assert follower.stdout.readline().endswith(b"] one\n")
    run.log(b"o\n")
    assert follower.stdout.readline().endswith(b"] two\n")
    run.log(b"three", 1, attempt=2)
    run.end(attempts=2)
    out, err = follower.communicate(timeout=60)
    assert (out[19:], err, follower.returncode) == (b"[rank 1 attempt 2 stdout] three\n", b"", 0)


def test_an_interrupt_only_stops_following(run, monkeypatch):
    run.log(b"one\n")
    monkeypatch.setattr("time.sleep", lambda _: signal.default_int_handler(signal.SIGINT, None))
    result = launch("logs", run.path, "-f")
    assert (result.code, result.raw[-4:], result.err.strip()) == (130, b"one\n", "")
    assert run.writer.take_requests() == {}


def test_a_closed_pipe_gives_no_traceback(run, start_logs):
    run.log(b"line\n" * 100_000)
    process = start_logs()
    assert process.stdout.readline().endswith(b"] line\n")
    process.stdout.close()
    assert (process.stderr.read(), process.wait(60)) == (b"", 1)


@pytest.mark.parametrize("piece", [b"x" * 1023 + b"\n", b"x" * 1024], ids=["lines", "one endless line"])
def test_a_large_log_is_read_as_a_stream(run, piece):
    run.log(piece * (32 << 10))
    run.end()
    tracemalloc.start()
    try:
        assert texts(run, "--grep", "absent") == []
        assert tracemalloc.get_traced_memory()[1] < 12 * LONGEST_LINE
    finally:
        tracemalloc.stop()
    assert sum(len(block.data) for block in LogReader(run.run, Selection()).new_blocks(True)) == 32 << 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--rank 3-1", "as in 0,2-3"),
        ("--rank 0,", "as in 0,2-3"),
        ("--rank 2-9", "no rank 4-9. Its ranks: 0-3"),
        ("--attempt 2", "no attempt 2"),
        ("--attempt 0", "--attempt"),
        ("--level loud", "--level"),
        ("--grep (", "not a regular expression"),
        ("--grep a{99999999999}", "not a regular expression"),
        ("--raw", "Add --rank N"),
        ("--raw --rank 0 --grep a", "unfiltered"),
    ],
)
def test_bad_options(run, options, message):
    result = launch("logs", run.path, *options.split())
    assert (result.code, result.raw) == (2, b"") and message in result.err


def test_equal_lines_are_folded_and_a_lone_one_waits_a_second():
    folder = Folder()
    for rank, text in [(0, "all"), (1, "all"), (2, "all"), (0, "two"), (2, "two"), (0, "two")]:
        folder.add(rank, text, 0)
    assert folder.due(0.5, 3) == ["[rank 0-2] all"]
    assert folder.due(1, 3) == ["[rank 0,2] two", "[rank 0] two"]


@seeded
@given(st.lists(st.tuples(st.sampled_from([0, 2]), st.sampled_from("abc"))))
def test_folding_keeps_each_rank_s_lines_in_order(lines):
    folder, shown = Folder(), []
    for position, (rank, text) in enumerate(lines):
        folder.add(rank, text, position / 5)
        shown += folder.due(position / 5, 2)
    shown += folder.due(math.inf, 2)
    for rank in (0, 2):
        assert [line[-1] for line in shown if str(rank) in line] == [text for r, text in lines if r == rank]


def test_the_console_hides_noise_and_earlier_attempts(run, capfd):
    run.log(b"of the last driver\n")
    run.writer.add_event("note", text="of the last driver")
    with Console(run.run):
        run.log(b"[WARNING] DISTRIBUTED(1,2) retrying\n[ERROR] DISTRIBUTED(1,2) \x1b[2Jfailed", attempt=2)
        run.writer.add_event("warning", text="look")
    out, err = capfd.readouterr()
    assert out == "[rank 0] [ERROR] DISTRIBUTED(1,2) failed\n"
    assert "WARNING: look" in err and "1 lines of framework noise" in err and "last driver" not in err


def test_the_console_shows_no_step_of_the_attempt_before(run, tmp_path):
    run.update(step=40, phase="ending")
    run.writer.add_event("attempt", attempt=2, ranks=2, from_step=30)
    shown = tmp_path / "console"
    with open(shown, "wb") as file, Console(run.run, from_its_beginning=True, remarks=file.fileno()):
        wait_until(lambda: "attempt 2: starting" in shown.read_text(), "the restart is shown")
        run.update(attempts=2, step=31, phase="training")
        wait_until(lambda: "step 31" in shown.read_text(), "the new attempt's step is shown")
    assert "step 40" not in shown.read_text()


@seeded
@given(
    st.lists(
        st.tuples(st.integers(1, 2), st.integers(0, 2), st.integers(0, 400), st.booleans()), max_size=30
    ),
    st.integers(0, 12),
    st.sampled_from([(), ("--rank", "1"), ("--grep", "1"), ("--raw", "--rank", "0", "--attempt", "1")]),
)
def test_the_tail_is_the_end_of_what_the_whole_would_show(chunks, count, options):
    with tempfile.TemporaryDirectory() as folder:
        run = WrittenRun(Path(folder, "run"), ranks=3)
        for number, (attempt, rank, length, ends) in enumerate(chunks):
            run.log(b"%d\n%s" % (number, b"x" * length) + b"\n" * ends, rank, attempt=attempt)
        run.end(attempts=2)
        whole = launch("logs", run.path, *options).out.splitlines(True)
        tail = launch("logs", run.path, *options, "--tail", count).out
        assert tail == "".join(whole[max(0, len(whole) - count) :])
