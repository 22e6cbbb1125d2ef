"""The hook and the supervisor around `init()`, for which a stand-in sleeps as MindSpore's does."""

import os
import socket
import threading
import time

import pytest
from one_node import Machine

from harness import wait_until

SCRIPT = """
import os, signal
from mindspore.communication.management import init
open("calls-init", "w").close()
init()
print(signal.getsignal(signal.SIGURG) == signal.SIG_DFL)
os._exit(0)  # no driver would open the exit barrier
"""
INIT = """
import ctypes, os, socket
def init():
    socket.create_connection(("127.0.0.1", int(os.environ["MS_SCHED_PORT"]))).close()
    print(ctypes.PyDLL(None).sleep(3600) > 0)  # with the GIL held; it returns the seconds that were left
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/wchan"), reason="this kernel does not show who sleeps")
def test_a_rank_waits_for_the_scheduler_and_is_woken_from_a_long_sleep(tmp_path):
    files = {"train.py": SCRIPT, "mindspore/communication/management.py": INIT}
    files |= dict.fromkeys(["mindspore/__init__.py", "mindspore/communication/__init__.py"], "")
    node = Machine(tmp_path, files, warm_start=False)

    def listen_late():
        wait_until((node.work / "calls-init").exists, "the rank calls init()")
        time.sleep(0.3)
        scheduler.listen()

    with socket.socket() as scheduler:
        scheduler.bind(("127.0.0.1", 0))
        node.port = scheduler.getsockname()[1]
        threading.Thread(target=listen_late).start()
        ending, printed, errors, _ = node.run()
    assert (ending.code, printed, errors) == (0, "True\nTrue\n", "")
