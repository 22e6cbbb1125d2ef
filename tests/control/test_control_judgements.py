"""Causes, the odd rank out, goodput, retention and the doctor's findings."""

import math
from types import SimpleNamespace

import pytest

from ranklaunch.control import health
from ranklaunch.control.failures import Failure, diagnose, root_cause
from ranklaunch.control.goodput import Goodput
from ranklaunch.control.hangs import HangWatch
from ranklaunch.control.known_errors import Blame
from ranklaunch.control.retention import Scores, best_step, to_prune
from ranklaunch.spec.model import Best, Checkpoints, Timeouts
from ranklaunch.wire.events import Ended


def ended(code=1, raised=None, lines=(), oom=False, shell=False, rank=0):
    error = {"exception": raised.partition(":")[0], "message": raised, "traceback": "trace"} if raised else {}
    return diagnose(rank, Ended(1, rank, code, 0, error, lines, oom), shell)


@pytest.mark.parametrize(
    ("report", "kind", "code", "message"),
    [
        ({"code": 3}, "exit", 3, "exited with code 3"),
        ({"raised": "ValueError: x"}, "exception", 1, "ValueError: x"),
        ({"code": -9}, "signal", 137, "killed by SIGKILL"),
        ({"code": -9, "oom": True}, "oom", 137, "killed by the kernel: out of memory"),
        ({"code": -11, "oom": True}, "signal", 139, "killed by SIGSEGV"),
        ({"code": -9, "lines": ["Out of Memory"]}, "signal", 137, "killed by SIGKILL"),
        ({"code": -6, "lines": ["Out of Memory"]}, "oom", 134, "killed by SIGABRT"),
        ({"code": 137, "shell": True, "oom": True}, "oom", 137, "killed by the kernel: out of memory"),
        ({"code": 137}, "exit", 137, "exited with code 137"),
        ({"code": 255, "shell": True}, "exit", 255, "exited with code 255"),
        ({"code": -40}, "signal", 168, "killed by signal 40"),
        ({"code": -9, "rank": None}, "signal", 1, "MindSpore's scheduler: killed by SIGKILL"),
    ],
)
def test_what_an_exit_means(report, kind, code, message):
    failure = ended(**report)
    assert (failure.kind, failure.exit_code, failure.message) == (kind, code, message)


KNOWN = {
    ("exception", Blame.CAUSE, False): "EI0001|EI0003|EI0004|EI0014|EI0005|EI0008|EI0016"
    "|Unsupported device target|No module named 'mindspore'",
    ("exception", Blame.CAUSE, True): "EI0007|EI0019|EJ0001|aclrtSetDevice failed|Duplicate GPU detected"
    "|registered repeatedly",
    ("oom", Blame.CAUSE, True): "EI0011|EL0004|Memory not enough|memory isn't enough|Out of Memory"
    "|Out of memory error on GPU 0|Malloc device memory failed|MemoryError"
    "|Allocate dynamic workspace memory failed|Malloc memory failed, type: 1|Memory isn't enough"
    "|The device memory is not enough|Failed to malloc 512 bytes|std::bad_alloc|Cannot allocate memory"
    "|NPU out of memory. Tried to allocate 2 GiB|CUDA_ERROR_OUT_OF_MEMORY|CUBLAS_STATUS_ALLOC_FAILED"
    "|rtMalloc failed, runtime result = 207001|ResourceExhaustedError|Unable to allocate 7.28 TiB",
    ("disk_full", Blame.CAUSE, False): "No space left on device|Disk quota exceeded",
    ("exception", Blame.UNCLEAR, True): "EI0012|EI0013|unhandled cuda error|unhandled system error",
    ("exception", Blame.VICTIM, True): "EI0002|EI0006|EI0015|remote process exited"
    "|Connection closed by remote peer|Topology build timed out|The state of the cluster is error"
    "|Failed to connect to the meta server|is the first one timed out|runtime result = 507046"
    "|Watchdog caught collective operation timeout|Timed out waiting 1800000ms for recv operation",
}


@pytest.mark.parametrize(
    ("text", "meaning"), [(t, m) for m, texts in KNOWN.items() for t in texts.split("|")]
)
def test_known_errors(text, meaning):
    failure = ended(raised=f"RuntimeError: {text}")
    assert (failure.kind, failure.blame, failure.retry) == meaning
    assert failure.advice and ended(lines=[f"[ERROR] {text}"]).advice == failure.advice


def test_only_a_wait_in_vain_is_a_time_out():
    texts = [
        "EI0002",
        "Stream synchronize timeout",
        "remote process exited",
        "loss 0.5070461",
        "read timed out",
    ]
    assert [text for text in texts if ended(raised=f"RuntimeError: {text}").is_time_out] == texts[:2]


RULER = "-" * 52


@pytest.mark.parametrize(
    ("raised", "headline"),
    [
        ("TypeError: \n\n  x must be a Tensor\n  but it is None", "TypeError: x must be a Tensor"),
        (
            f"RuntimeError: \n{RULER}\n- Kernel error:\n{RULER}\nLaunch failed\nmore",
            "RuntimeError: Launch failed",
        ),
        (
            "ValueError: these keys are missing:\n  conv1\n  conv2",
            "ValueError: these keys are missing: conv1",
        ),
        ("KeyError: " + "k" * 4000, "KeyError: " + "k" * 490 + "…"),
    ],
    ids=["blank start", "MindSpore's sections", "a list", "one long line"],
)
def test_a_long_error_has_a_headline_that_says_something(raised, headline):
    assert ended(raised=raised).message == headline


def test_a_known_error_counts_wherever_it_stands_in_a_long_message():
    assert ended(raised="RuntimeError: Launch failed\n" + "detail\n" * 900 + "EL0004").kind == "oom"


def test_earlier_connection_trouble_does_not_make_a_victim():
    text = "Failed to connect to the meta server"
    assert ended(lines=[f"[WARNING] {text}"]).blame is Blame.CAUSE
    assert ended(raised="KeyError: 1", lines=[text]).blame is Blame.CAUSE


def test_code_that_cannot_run_is_not_retried():
    names = ["UsageError", "SyntaxError", "IndentationError", "TabError", "OSError"]
    assert [name for name in names if ended(raised=f"{name}: x").retry] == ["OSError"]


def test_the_earliest_failure_that_is_no_victim_is_the_cause():
    blames = [Blame.VICTIM, Blame.UNCLEAR, Blame.CAUSE, Blame.CAUSE, Blame.LOST]
    failures = [Failure("exit", "x", time=rank, rank=rank, blame=blame) for rank, blame in enumerate(blames)]
    assert [root_cause(failures[:count][::-1]).failure.rank for count in range(1, 6)] == [0, 1, 2, 2, 4]


def test_equal_errors_are_grouped():
    messages = ["bad 0 at 0x7f", "bad 1 at 0xab", "peer 2 left", "peer 3 left", "other"]
    failures = [Failure("exception", message, rank, rank) for rank, message in enumerate(messages)]
    cause = root_cause(failures * 2)
    assert (cause.same, cause.others) == ((1,), (((2, 3), "peer 2 left"), ((4,), "other")))


COLLECTIVE, OTHER, OWN = ["run (/x/mindspore/a.py:1)"], ["run (/x/mindspore/b.py:2)"], ["read (train.py:3)"]


@pytest.mark.parametrize(
    ("stacks", "steps", "suspended", "waiting", "rank", "reason"),
    [
        ([OWN, COLLECTIVE, []], [4, 5, 5], [2], [], 2, "suspended"),
        ([COLLECTIVE, OWN, COLLECTIVE], [5, 5, 5], [], [], 1, "in a collective"),
        ([COLLECTIVE] * 3, [5, 5, 5], [], [2], 2, "it has finished"),
        ([[], [], []], [5, 4, 3], [], [], 2, "behind"),
        ([COLLECTIVE, OTHER, COLLECTIVE], [5, 5, 5], [], [], 1, "differs"),
        ([COLLECTIVE] * 3, [5, 5, 5], [], [], None, "no rank stands out"),
        ([OWN], [5], [], [], 0, "only one"),
    ],
)
def test_the_odd_rank_out(stacks, steps, suspended, waiting, rank, reason):
    watch = HangWatch(Timeouts(), len(steps), False, False, 0)
    for each, step in enumerate(steps):
        watch.stepped(each, step, 1)
    for each in waiting:
        watch.entered(each, "waiting", 2)
    named, evidence = watch.odd_one_out(dict(enumerate(stacks)), suspended)
    assert named == rank and reason in evidence


def test_goodput_gives_each_second_one_use():
    goodput = Goodput({}, -1, 100)
    for step, now in [(1, 110), (1, 110.5), (11, 120), (10, 121)]:
        goodput.stepped(step, now)
    goodput.restarting()
    goodput.stepped(6, 127)
    goodput.stepped(16, 137)
    goodput.finish(140)
    seconds = {"useful": 15, "startup": 10, "repeated": 5, "recovery": 7, "shutdown": 3}
    assert goodput.summary() == {f"{use}_seconds": s for use, s in seconds.items()} | {"fraction": 0.375}

    resumed = Goodput(goodput.summary(), goodput.furthest_step, 5000)
    resumed.stepped(17, 5010)
    assert (resumed.summary()["recovery_seconds"], resumed.summary()["fraction"]) == (17, 0.3)


@pytest.mark.parametrize(
    ("mode", "values", "kept"),
    [
        ("max", [1, 9, 2, 3], [20, 40]),
        ("min", [1, 9, 2, 3], [10, 40]),
        ("max", [1, 2, 3, 4], [40]),
        ("max", [5, 5, 5, 5], [10, 40]),
        ("max", [math.nan, 1, math.inf, math.nan], [20, 40]),
        ("min", [math.nan] * 4, [40]),
    ],
)
@pytest.mark.parametrize("reports_late", [False, True])
def test_the_newest_and_the_best_stay(mode, values, kept, reports_late):
    policy = Checkpoints(keep=1, best=Best(metric="val", mode=mode))
    scores, stored = Scores(policy.best, {}), []
    for step, value in zip((10, 20, 30, 40), values, strict=True):
        if not reports_late:
            scores.observe(0, step, {"val": value})
        stored.append(step)
        scores.committed(step)
        scores.update(stored)
        stored = sorted(set(stored) - set(to_prune(policy, stored, scores.by_step)))
        scores.observe(0, step, {"val": value})
    scores.update(stored)
    assert sorted(set(stored) - set(to_prune(policy, stored, scores.by_step))) == kept


def test_a_score_is_the_ranks_mean_of_the_last_report_since_the_checkpoint_before():
    scores = Scores(Best(metric="val"), {})
    for rank, step, value in [(0, 3, 9), (0, 8, 1), (1, 8, 2), (0, 25, 7)]:
        scores.observe(rank, step, {"val": value})
    scores.committed(10)
    scores.committed(20)
    scores.update([10, 20])
    assert scores.by_step == {10: 1.5}


def test_a_checkpoint_made_again_does_not_inherit_the_damaged_one_s_score():
    scores = Scores(Best(metric="val"), {10: 1, 20: 9})
    scores.restarting(10)
    scores.committed(20)
    scores.update([10, 20])
    assert best_step(Best(metric="val"), scores.by_step) == 10


def levels(findings):
    findings = list(findings)
    assert all(bool(finding.remedy) == (finding.level != "ok") for finding in findings)
    return [f"{finding.level} {finding.topic}" for finding in findings]


def test_the_doctor_on_disks_and_clocks():
    assert levels([*health.disk("a", 5 << 30), *health.disk("a", 1 << 30)]) == ["ok disk", "warning disk"]
    assert levels([*health.clock("a", 1), *health.clock("a", -1.5)]) == ["ok clock", "warning clock"]


@pytest.mark.parametrize(
    ("version", "problem", "toolkit", "expected"),
    [
        ("2.10.0", "", "8.0", ["ok MindSpore", "ok CANN"]),
        ("2.1.0", "", "", ["warning MindSpore", "FAIL CANN"]),
        ("", "not installed", "8.0", ["FAIL MindSpore", "ok CANN"]),
    ],
)
def test_the_doctor_on_software(version, problem, toolkit, expected):
    framework = {"name": "MindSpore", "version": version, "problem": problem}
    facts = {"python": "3.11", "framework": framework, "toolkit": {"name": "CANN", "found": toolkit}}
    assert levels(health.software("a", "python", facts, "")) == ["ok Python", *expected]


def test_the_doctor_on_a_python_that_does_not_run():
    [finding] = health.software("a", "py", None, "first\nlast\n")
    assert (finding.level, finding.text) == ("FAIL", "py could not run the check: last")


def test_the_doctor_on_cards():
    cards = {str(card): {"physical": card, "chip": "910B"} for card in (4, 5)}
    node = SimpleNamespace(cards=cards, card_addresses={4: "192.0.2.4"})
    assert levels(health.cards("a", node, needs_addresses=False)) == ["ok cards", "ok addresses"]
    _, missing = health.cards("a", node, needs_addresses=True)
    assert (missing.level, missing.text) == ("FAIL", "card 5 has no address")


def test_the_doctor_on_the_all_reduce():
    cause = {"rank": 1, "host": "b", "message": "boom", "advice": ""}
    good = health.all_reduce("a", {"state": "succeeded", "ranks": [0, 1], "device": "cpu"})
    bad = health.all_reduce("a", {"state": "failed", "cause": cause})
    stopped = health.all_reduce("a", {"state": "stopped", "cause": None})
    assert levels([good, bad, stopped]) == ["ok all-reduce", "FAIL all-reduce", "FAIL all-reduce"]
    assert (good.text, bad.text) == ("2 rank(s) on cpu got the right sum", "rank 1 on b: boom")
