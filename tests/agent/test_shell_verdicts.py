"""A rank's verdict when its command is a shell script: real bash, real programs, the real hook."""

import asyncio
import os
import subprocess

import pytest
from one_rank import Rank, of_kind, run_command

from ranklaunch.agent.host import preparation
from ranklaunch.agent.ranks import shell
from ranklaunch.control.failures import diagnose
from ranklaunch.wire import events as ev
from ranklaunch.wire.requests import Prepare

# It does what its arguments say, in turn. `step` reports one, and `print` prints one and lets it be read.
PROGRAM = """
import os, sys, time
import ranklaunch_worker as job

for word in sys.argv[1:]:
    if word == "step": job.report(1, loss=0.5)
    if word == "print": print("step: 7, loss: 0.5"); time.sleep(1)
    if word == "join": job.session.send("joined")
    if word == "raise": raise KeyError("label")
    if word == "once" and not os.path.exists("tried"): open("tried", "w"); sys.exit(5)
    if word.startswith("signal"): os.kill(os.getpid(), int(word[6:]))
    if word.startswith("_exit"): os._exit(int(word[5:]))
    if word == "exec": os.execvp("true", ["true"])
    if word == "sleep": time.sleep(3600)
"""


@pytest.fixture
def folder(tmp_path):
    for name in ("fit.py", "train.py", "tool.py"):
        (tmp_path / name).write_text(PROGRAM)
    (tmp_path / "inner.sh").write_text('python fit.py "$@" > log 2>&1\necho finished\n')
    (tmp_path / "native").write_text('#!/bin/sh\nsleep 2; echo "step: 1"; sleep 0.3; exit 6\n')
    (tmp_path / "native").chmod(0o755)
    return tmp_path


def outcome(folder, script):
    """The failure or None, and the lines that were told of."""
    events, _ = run_command(folder, ["bash", "-c", script])
    [ending] = of_kind(events, ev.Ended)
    lines = [(event.subject, event.code) for event in of_kind(events, ev.LineFailed)]
    return diagnose(0, ending, through_shell=True) if ending.code else None, lines


@pytest.mark.parametrize(
    ("script", "kind", "code", "words"),
    [
        ("python fit.py step raise 2>&1 | tee log", "exception", 1, "KeyError: 'label'"),
        ("python fit.py raise | tee log", "exception", 1, "KeyError"),
        ("python fit.py print raise\npython tool.py", "exception", 1, "KeyError"),
        ("python fit.py step signal9 | tee log", "signal", 137, "SIGKILL"),
        ("python fit.py step signal11; echo done", "signal", 139, "SIGSEGV"),
        ("python fit.py step _exit3; echo done", "exit", 3, "code 3"),
        ("python fit.py step raise || true", "exception", 1, "KeyError"),
        ("python fit.py step raise & wait", "exception", 1, "KeyError"),
        ("python fit.py step raise; python tool.py _exit4", "exception", 1, "KeyError"),
        ("python fit.py step raise; python fit.py step", "exception", 1, "KeyError"),
        ("python train.py raise; python tool.py step", "exception", 1, "KeyError"),
        ("for s in 1 2; do SEED=$s python fit.py step once | cat; done", "exit", 5, "code 5"),
        ("python -W ignore train.py | tee log\npython tool.py", "exception", 1, "KeyError"),
        ("python fit.py raise && echo well\necho bye", "exception", 1, "KeyError"),
        ("trap 'echo own' ERR; python fit.py raise; python -c pass", "exception", 1, "KeyError"),
        ("timeout 60 python fit.py step signal9 | tee log", "signal", 137, "SIGKILL"),
        (
            "python train.py sleep > log & until [ -s log ]; do :; done",
            "exit",
            1,
            "`train.py` still ran. End it with `wait`",
        ),
        ("bash inner.sh step raise", "exception", 1, "KeyError"),
        ("bash inner.sh step signal9", "signal", 1, "`fit.py` was killed"),
        ("cd . && python fit.py step signal9 && true", "signal", 137, "SIGKILL"),
        ("python -I train.py raise 2>&1 | tee log", "exit", 1, "the pipe with `tee log`"),
        ("./native | cat", "exit", 6, "the pipe with `cat`"),
        ("sh -c 'kill -ABRT $$'; true", "signal", 134, "SIGABRT"),
    ],
)
def test_a_training_program_that_died_has_failed_whatever_the_shell_returns(
    folder, script, kind, code, words
):
    (folder / "train.py").write_text(
        "import sys, time; print(); time.sleep(99 * ('sleep' in sys.argv)); {}[0]"
    )
    failure, _ = outcome(folder, script)
    assert (failure.kind, failure.exit_code) == (kind, code)
    assert words in failure.message


@pytest.mark.parametrize(
    ("script", "told"),
    [
        ("mkdir .\npython fit.py step", [("`mkdir .`", 1)]),
        ("python tool.py raise; python fit.py", [("`python tool.py raise`", 1)]),
        ("python fit.py step; python tool.py signal9; true", [("`python tool.py signal9`", 137)]),
        ("python fit.py step; cat absent | sort", [("a command in the pipe with `sort`", 1)]),
        ("python train.py; python tool.py raise; true", [("`python tool.py raise`", 1)]),
        ("python tool.py raise && echo well; python fit.py step", [("`tool.py`", 1)]),
        ("bash -c 'python fit.py; python tool.py raise || true'", [("`tool.py`", 1)]),
        ("python tool.py raise || echo optional", []),
        ("V=$(python -c 'import absent' || echo none); echo $V", []),
        ("bash -c 'python train.py raise || python train.py step'", []),
        ("set -o pipefail; python fit.py step raise | cat || python fit.py step", []),
        (
            "python train.py _exit3; if [ $? != 0 ]; then python train.py step; fi",
            [("`python train.py _exit3`", 3)],
        ),
        ("timeout 1 python fit.py step sleep || [ $? = 124 ]", []),
        ("timeout 1 python train.py sleep; true", [("`timeout 1 python train.py sleep`", 124)]),
        ("cp tool.py train_log.py; python train_log.py sleep & python fit.py step; kill $!", []),
        ("python fit.py print & fit=$!; python tool.py sleep & wait $fit", []),
        ("if python -c 'import absent'; then :; fi; [ -e absent ]; yes | head -1", []),
        ("python fit.py step _exit0 | tee log", []),
        ("python fit.py step exec; true", []),
        ("until python fit.py step once; do :; done", []),
        ("python fit.py step raise || python fit.py step", []),
        ("python tool.py sleep & python fit.py step; kill $!; wait", []),
        ("python -c \"import os; os.system('python fit.py step raise')\"; true", []),
    ],
)
def test_a_command_that_works_keeps_working_and_its_failed_lines_are_told(folder, script, told):
    assert outcome(folder, script) == (None, told)


def test_the_line_that_ends_the_command_is_its_failure_and_no_warning(folder):
    failure, told = outcome(folder, "mkdir .\nsh -c 'exit 7'")
    assert (failure.exit_code, told) == (7, [("`mkdir .`", 1)])


def test_a_death_in_the_group_does_not_wait_for_the_rest_of_the_command(folder):
    async def run():
        rank = Rank(folder, ["bash", "-c", "python fit.py join signal9 | cat; sleep 3600"])
        error = await rank.until(ev.Ended, lingers=True)
        await rank.supervision.kill()
        return error

    assert asyncio.run(asyncio.wait_for(run(), 60)).code == -9


def test_what_we_kill_ourselves_has_not_failed(folder):
    async def run():
        rank = Rank(folder, ["bash", "-c", "python fit.py join step sleep | cat"])
        await rank.until(ev.Metrics)
        await rank.supervision.kill()
        return (await rank.until(ev.Ended)).killed, of_kind(rank.events, ev.Ended, lingers=True)

    assert asyncio.run(asyncio.wait_for(run(), 60)) == (True, [])


def test_the_next_program_of_a_command_is_watched_once_the_first_has_left(folder):
    async def run():
        script = "python -c 'import ranklaunch_worker.session as s; s.send(\"barrier\")' && sleep 3600"
        rank = Rank(folder, ["bash", "-c", script])
        await rank.until(ev.AtBarrier)
        rank.supervision.release()
        phase = await rank.until(ev.EnteredPhase)
        await rank.supervision.kill()
        return phase.phase

    assert asyncio.run(asyncio.wait_for(run(), 60)) == "continuing"


@pytest.mark.parametrize(
    "script",
    [
        "mkdir -p a/b; echo $_; false; echo $? $_; false | true; echo ${PIPESTATUS[@]}",
        "set -eu; false || echo x; false | cat; echo $LINENO\necho $LINENO; false; echo never",
        "set -x; IFS=,; false | cat; [[ abc =~ (b) ]]; echo ${BASH_REMATCH[1]}",
        "#!/bin/bash\nset -o pipefail; trap 'echo own $?' EXIT; false | cat",
        "f() { false; return 3; }; f; echo $? $# $0; cat <<E\n$(false; echo text)\nE\nexit 4",
    ],
)
def test_the_traps_change_nothing_that_a_script_does(tmp_path, script):
    plain, traced = (
        subprocess.run(["bash", "-c", start + script], cwd=tmp_path, capture_output=True, text=True)
        for start in ("", shell.traps(tmp_path, str(tmp_path / "reports")))
    )
    assert (traced.returncode, traced.stdout) == (plain.returncode, plain.stdout)
    assert sorted(traced.stderr.splitlines()) == sorted(plain.stderr.splitlines())  # a pipe's parts race


def test_a_failed_line_of_setup_is_told_with_its_own_words(tmp_path):
    (tmp_path / "set_env.sh").write_text("false\nexport TOOLKIT=1\n")
    script = "set -a; source set_env.sh\nsh -c 'echo no module cann >&2; exit 3'\nWANTED=1"
    left = asyncio.run(
        preparation.run_setup(Prepare(script, {"PATH": os.defpath}, str(tmp_path), 60, None, ""), tmp_path)
    )
    env, failed, problem = left.env, left.failed_lines, left.problem
    assert (env.keys() - {"PATH"}, problem) == ({"TOOLKIT", "WANTED"}, "")
    assert failed == [
        "in `setup`, `sh -c 'echo no module cann >&2; exit 3'` failed with exit code 3, and the rest went "
        "on. The output until then:\n    no module cann"
    ]
