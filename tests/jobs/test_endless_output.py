"""A node's own disk, while a job prints and reports without end."""

import pytest

from ranklaunch.store import cleaning

pytestmark = pytest.mark.in_process
FLOOD = """
import time
import ranklaunch_worker as job
for step in range(1, 10**9):
    print(("x" * 999 + "\\n") * 20, end="")
    job.report(step, **{f"a_metric_with_a_long_name_{'_' * 150}{n}": 0.5 for n in range(20)})
    time.sleep(0.001)
"""


def test_the_nodes_disk_use_stays_flat(project):
    project.write("flood.py", FLOOD)
    project.start(project.spec(run="python flood.py", framework="none", ranks=1), "--run-dir", "run")
    project.await_steps(4000)  # 80 MB of lines, and 15 MB of reports
    (messages,) = project.temp.rglob("messages.jsonl")
    assert cleaning.size_of([project.temp]) < messages.stat().st_size / 2
