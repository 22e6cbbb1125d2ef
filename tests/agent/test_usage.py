"""What ranks use, measured on real processes."""

import subprocess
import sys

from ranklaunch.agent.host.usage import ProcessMeter

WORKER = """
import time
held = b"x" * (100 << 20)
print(flush=True)
input()
began = time.process_time()
while time.process_time() < began + 0.2:
    pass
print(flush=True)
input()
"""


def test_a_ranks_children_count_and_a_rank_that_is_gone_is_left_out():
    meter, pipes = ProcessMeter(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(["sh", "-c", '"$0" -c "$1"; true', sys.executable, WORKER], **pipes) as shell:
        shell.stdout.readline()
        first = meter.read([shell.pid])[shell.pid]
        shell.stdin.write(b"\n")
        shell.stdout.readline()
        second = meter.read([shell.pid])[shell.pid]
        shell.stdin.write(b"\n")
    assert first["cpu_percent"] is None and 100 << 20 < first["memory_bytes"] < 200 << 20
    assert second["cpu_percent"] > 0
    assert meter.read([shell.pid]) == {}
