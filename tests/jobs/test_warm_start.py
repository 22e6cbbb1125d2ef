"""Whole jobs whose ranks come from a standby."""

import pytest

from harness import each, wait_until

# Processes that stem from one import share its addresses and its hash seed.
SCRIPT = """
import os, time
import mindspore as ms
from mindspore.communication import init

ms.set_device("CPU")
init()
print(id(ms), hash("seed"))
ms.ops.AllReduce()(ms.Tensor([1.0], ms.float32)).asnumpy()
if os.environ["LAUNCH_ATTEMPT"] + os.environ["RANK_ID"] == "11":
    os.abort()
print("step: 1")
time.sleep(3600)
"""


@pytest.mark.parametrize("setup", [None, "export UNGUESSED=1"], ids=["before Ray", "after setup"])
def test_one_import_serves_every_attempt_and_goes_with_a_killed_launcher(project, setup):
    project.write("train.py", SCRIPT)
    fields = {"setup": setup} if setup else {}
    job = project.start(project.spec(run="python train.py", retry={"max": 1}, **fields), "--run-dir", "run")
    project.await_steps(attempt=2)
    lines = project.launch("logs", "run", "--stream", "stdout", "--grep", r"^\d+ -?\d+$").stdout.splitlines()
    assert len(lines) == 4
    assert len({tuple(line.split()[-2:]) for line in lines}) == 1
    commands = each("cmdline", project.processes())
    [standby] = [process for process, argv in commands.items() if "standby.serve()" in "".join(argv)]
    assert (standby.ppid() == job.pid) == (setup is None)

    job.kill()
    wait_until(lambda: not project.processes(), "all have left")
    assert list(project.temp.iterdir()) == []
