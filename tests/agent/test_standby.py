"""Starting from a standby: real processes and the real hook, without Ray."""

import asyncio
import json
import os
import shutil

import psutil
import pytest
from one_node import Machine

from harness import is_alive, wait_until
from ranklaunch.agent.warm_start import programs, standby
from ranklaunch.plan.binding import Node
from ranklaunch.plan.warm_start import standby_order
from ranklaunch.spec.model import JobSpec
from ranklaunch_worker.protocol import TRAINER

# Quick to import, for the tests that are about processes and not about MindSpore.
STAND_IN = """
import os, sys, time
from unittest import mock
sys.modules["mindspore._c_expression"] = mock.Mock()
IMPORTED_BY = os.getpid()
print("a warning of the import", file=sys.stderr)
"""
SHOW_IMPORTER = "import mindspore, os\nprint(mindspore.IMPORTED_BY, os.getpid())"

# All that a script can see of how it was started.
LOOK_AROUND = """
import json, os, signal, sys
import mindspore as ms
import numpy as np
import psutil
from mindspore.graph import api
from mindspore.train.callback import _checkpoint

sys.stdout.reconfigure(encoding="utf-8")
seen = {
    "argv": sys.argv, "orig_argv": sys.orig_argv, "ps": open("/proc/self/cmdline").read().rstrip("\\0"),
    "main": {name: type(value).__name__ for name, value in vars(sys.modules["__main__"]).items()},
    "name": __name__, "file": __file__, "spec": __spec__ and __spec__.name, "path": sys.path,
    "executable": sys.executable, "cwd": os.getcwd(), "stdin": sys.stdin.read(),
    "env": {name: value for name, value in os.environ.items() if name not in ("_", "SHLVL")},
    "ps e": psutil.Process().environ()["RANK_ID"],
    "files": sorted(os.readlink(f"/proc/self/fd/{n}").partition(":")[0].rstrip("0123456789")
                    for n in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{n}")),
    "signals": [str(signal.getsignal(n))[:20] for n in range(1, 32)],
    "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])), "leads": os.getsid(0) == os.getpid(),
    "mindspore": [ms.get_context("device_id"), api.entry_script_path, _checkpoint._cur_dir],
}
drawn = [np.random.rand(), float(ms.ops.standard_normal((1,)).asnumpy()[0]),
         float(ms.nn.Dense(1, 1).weight.asnumpy()[0, 0]),
         [int(row[0]) for row in ms.dataset.NumpySlicesDataset(list(range(20))).create_tuple_iterator()]]
print(json.dumps({"seen": seen, "drawn": drawn}))
raise KeyError("the end")
"""


@pytest.fixture
def machine(tmp_path):
    made = []

    def make(files, stand_in=STAND_IN, **options):
        made.append(Machine(tmp_path, files | ({"mindspore.py": stand_in} if stand_in else {}), **options))
        return made[0]

    yield make
    made[0].standby.close()


@pytest.mark.parametrize(
    ("run", "device"),
    [
        ("python -u train.py --rank $RANK_ID ${params.empty} 'a  b' *.py", "cpu"),
        (["python", "-m", "tools.train", "x y"], "gpu"),
    ],
)
def test_a_script_sees_what_it_sees_in_a_fresh_process(machine, run, device):
    files = {"train.py": LOOK_AROUND, "tools/train.py": LOOK_AROUND}
    node = machine(files, stand_in=None, run=run, device=device, params={"empty": ""})
    (warm_end, warm, warm_errors, refusal), (_, again, _, _) = node.run(), node.run()
    plain_end, plain, plain_errors, _ = node.run(warm=False)
    warm, again, plain = map(json.loads, (warm, again, plain))
    assert not refusal
    assert warm["seen"] == again["seen"] == plain["seen"]
    assert warm["seen"]["mindspore"][0] == 1
    assert all(one != other for one, other in zip(warm["drawn"], again["drawn"], strict=True))
    assert warm_errors.partition("Traceback")[2] == plain_errors.partition("Traceback")[2] != ""
    assert (warm_end.code, warm_end.error["traceback"]) == (1, plain_end.error["traceback"])


def test_on_cpu_all_ranks_and_attempts_share_one_import_and_each_log_has_its_warnings(machine):
    node = machine({"train.py": SHOW_IMPORTER})
    for rank in (0, 1, 0):
        _, printed, errors, _ = node.run(rank)
        assert int(printed.split()[0]) == node.owned.pid
        assert errors == "a warning of the import\n"


def test_with_cards_each_rank_has_imported_for_itself_before_it_is_asked(machine):
    marking = STAND_IN + "open(f'imported-{os.getpid()}', 'w').close()"
    node = machine({"train.py": SHOW_IMPORTER}, stand_in=marking, device="ascend")
    ahead = wait_until(
        lambda: len(found := list(node.work.glob("imported-*"))) == 3 and found, "all imported"
    )
    pids = [node.run(rank)[1].split() for rank in (1, 0, 1)]
    assert all(importer == own for importer, own in pids)
    assert {own for _, own in pids[:2]} < {file.name.partition("-")[2] for file in ahead}


def test_a_bound_rank_has_imported_on_its_own_cpus(machine):
    first, *_, last = sorted(os.sched_getaffinity(0)) * 2
    script = {"train.py": SHOW_IMPORTER + "\nprint(*mindspore.CPUS)"}
    node = machine(
        script, STAND_IN + "CPUS = os.sched_getaffinity(0)", device="ascend", cpus=[[first], [last]]
    )
    assert [int(node.run(rank)[1].split()[-1]) for rank in (1, 0)] == [last, first]


def test_a_rank_inherits_from_its_supervisor_and_not_from_the_standbys_owner(machine, monkeypatch):
    script = "import mindspore, os\nprint(os.umask(0), open('/proc/self/oom_score_adj').read())"
    node = machine({"train.py": script})
    inherited = standby._inheritance(()) | {"umask": 0o27, "oom_score": "1000"}
    monkeypatch.setattr(standby, "_inheritance", lambda cpus: inherited)
    assert node.run()[1].split() == [str(0o27), "1000"]


def test_a_module_that_the_standby_would_hide_is_still_the_users(machine):
    node = machine({"train.py": "import mindspore, resource", "resource/__init__.py": "print('mine')"})
    _, printed, _, said = node.run()
    assert printed == "mine\n"
    assert "resource/__init__.py has the name of a module" in said


def test_a_wrapper_in_the_place_of_python_runs_for_each_rank(machine):
    node = machine({"train.py": SHOW_IMPORTER, "wrapper": "#!/bin/sh"})
    assert "is a script" in node.standby.ensure(node.order | {"interpreter": node.work / "wrapper"})[1]


def test_a_request_too_large_to_wait_in_the_socket_starts_plainly(machine):
    hanging = STAND_IN + "'RANK_ID' in os.environ or time.sleep(999)"
    node = machine({"train.py": SHOW_IMPORTER}, hanging, env={f"V{n}": "x" * 100_000 for n in range(6)})
    assert node.run()[0].code == 0


@pytest.mark.parametrize("ending", ["sys.exit(3)", "raise SystemExit(3)", "os._exit(3)"])
def test_the_exit_code_is_the_ranks(machine, ending):
    assert machine({"train.py": f"import os, sys, mindspore\n{ending}"}).run()[0].code == 3


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ("import threading; threading.Thread(target=time.sleep, args=(99,), daemon=True).start()", "threads"),
        ("os.environ['RANK_ID']", "raised KeyError"),
        ("'RANK_ID' in os.environ or os.abort()", ""),
    ],
)
def test_a_standby_that_cannot_serve_gives_way_to_a_plain_start(machine, trouble, reason):
    ending, printed, errors, said = machine({"train.py": SHOW_IMPORTER}, stand_in=STAND_IN + trouble).run()
    assert (ending.code, errors) == (0, "a warning of the import\n")
    assert len(set(printed.split())) == 1
    assert reason in said


def test_the_users_sitecustomize_runs_in_each_rank(machine):
    files = {"train.py": SHOW_IMPORTER, "site/sitecustomize.py": "import os; print(os.getenv('RANK_ID'))"}
    _, printed, _, said = machine(files, env={"PYTHONPATH": "site"}).run()
    assert printed.startswith("1\n")
    assert "sitecustomize.py must run in each rank" in said


def test_a_standby_that_was_killed_is_passed_over_and_then_replaced(machine):
    node = machine({"train.py": SHOW_IMPORTER})
    node.owned.kill()
    wait_until(lambda: not is_alive(node.owned), "it died")
    assert len(set(node.run()[1].split())) == 1
    node.standby.ensure(node.order)
    assert len(set(node.run()[1].split())) == 2


@pytest.mark.parametrize("device", ["cpu", "ascend"])
def test_an_import_that_hangs_delays_no_stop_and_ends_with_its_owner(machine, device):
    hanging = STAND_IN + "open(f'hangs-{os.getpid()}', 'w').close(); time.sleep(999)"
    node = machine({"train.py": SHOW_IMPORTER}, stand_in=hanging, device=device)
    count = 1 if device == "cpu" else 3
    marks = wait_until(lambda: len(found := list(node.work.glob("hangs-*"))) == count and found, "they hang")
    importers = [psutil.Process(int(mark.name.partition("-")[2])) for mark in marks]

    async def start_and(how):
        running = await node.start()
        await getattr(running, how)()
        await running.finished
        shutil.rmtree(running.channel.folder)
        ending = node.events[-1]
        return ending.code, ending.killed, ending.awaited_standby

    assert asyncio.run(start_and("kill")) == (-9, True, True)
    assert asyncio.run(start_and("terminate")) == (-15, False, True)
    os.close(node.standby._lifeline)  # all that an owner's SIGKILL does
    node.standby._lifeline = None
    wait_until(lambda: not any(map(is_alive, [node.owned, *importers])), "they ended")


def test_a_rank_outlives_the_standby_and_is_killed_with_its_daemons(machine):
    script = (
        "import mindspore, os, time\nos.system('setsid sleep 999 & echo $! >d; mv d daemon')\ntime.sleep(999)"
    )
    node = machine({"train.py": script})

    async def scene():
        running = await node.start()
        while not ((node.work / "daemon").exists() and running.pid):
            await asyncio.sleep(0.01)
        family = [psutil.Process(running.pid), psutil.Process(int((node.work / "daemon").read_text()))]
        node.standby.close()
        assert all(map(is_alive, family))
        await running.kill()
        assert not any(map(is_alive, family))

    asyncio.run(asyncio.wait_for(scene(), 60))


def verdict(folder, files, arguments=("train.py",)):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    try:
        order = {
            "arguments": arguments,
            "cwd": str(folder),
            "env": {},
            "modules": ["mindspore"],
            "importers": [],
        }
        programs.examine(order, folder / "lib")
    except programs.Unfit as reason:
        return str(reason)
    return "warm"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"train.py": '"""Doc."""\nimport os, numpy as np\nN = 3\nfrom mindspore import nn\nmain()'}, "warm"),
        ({"train.py": "from src.net import Net", "src/net.py": "import mindspore.nn\nx = f()"}, "warm"),
        (
            {"train.py": "import src", "src/__init__.py": "from . import a", "src/a.py": "import mindspore"},
            "warm",
        ),
        ({"train.py": "import a, mindspore", "a.py": "import a, train\ndef f(x=1): g()"}, "warm"),
        ({"train.py": "import os\nos.environ['GLOG_v'] = '3'\nimport mindspore"}, "train.py:2 runs code"),
        ({"train.py": "import config, mindspore", "config.py": "x = load()"}, "config.py:1 runs code"),
        ({"train.py": "import random, mindspore", "random.py": "seed()"}, "random.py:1 runs code"),
        ({"train.py": "import cv2\nimport mindspore"}, "train.py:1 imports cv2"),
        ({"train.py": "def main():\n import mindspore\nmain()"}, "train.py:3 runs code"),
        ({"train.py": "print('no framework')"}, ""),
        ({"train.py": "import os"}, ""),
        ({"train.py": "import mindspore\nprint 1"}, ""),
        ({}, ""),
    ],
)
def test_only_a_program_that_imports_mindspore_first_starts_warm(tmp_path, files, expected):
    assert verdict(tmp_path, files).removesuffix(" before importing mindspore") == expected


def test_a_users_recipe_is_examined_too(tmp_path):
    trainer = ["-m", TRAINER]
    assert verdict(tmp_path, {}, [*trainer, "digits"]) == "warm"
    assert verdict(tmp_path, {"a.py": "import mindspore"}, [*trainer, "a:A"]) == "warm"
    assert "b.py:1" in verdict(tmp_path, {"b.py": "tune()\nimport mindspore"}, [*trainer, "b:B"])


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({"run": "python3 -u a/train.py \\\n --lr $LR\n"}, ["a/train.py"]),
        ({"run": ["/env/bin/python", "-m", "a.b", "c"]}, ["-m", "a.b"]),
        ({"recipe": "digits"}, ["-m", TRAINER, "digits"]),
        *(({"run": run}, None) for run in ("bash a.sh", "python a.py | tee x", "A=1 python a.py", "python")),
        *(({"run": run}, None) for run in ("python $RANK_ID.py", "python -O a.py", "python -m", "python 'a")),
        ({"run": "python a.py", "warm_start": False}, None),
        ({"run": "python a.py", "framework": "none"}, None),
        ({"run": "python a.py", "cwd": "per_rank"}, None),
        ({"run": "python a.py", "env": {"GLOG_log_dir": "logs"}}, None),
    ],
)
def test_which_commands_may_start_warm(fields, arguments):
    node = Node("h", "::1", 2, [0], {}, "/env/bin/python", "/env/bin", "/work", "/scratch")
    order = standby_order(JobSpec(**fields), "cpu", node, [], [])
    assert (order and order["arguments"]) == arguments
