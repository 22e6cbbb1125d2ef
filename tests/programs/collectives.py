"""All-reduces in a loop. In the third, rank 1 does what the argument says while its peers wait."""

import os
import signal
import sys
import time

import mindspore as ms
from mindspore.communication import get_rank, init

import ranklaunch_worker as job


def stuck_in_own_code():
    time.sleep(3600)


def misbehave(how):
    print("about to", how, "at", time.time())
    if how == "raise":
        raise ValueError("bad label 17")
    if how == "exit":
        raise SystemExit(3)
    if how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "hang":
        stuck_in_own_code()
    if how == "pause":
        time.sleep(60)


ms.set_device("CPU")
init()
for step in range(1, 6):
    if step == 3 and get_rank() == 1:
        time.sleep(0.5)
        misbehave(sys.argv[1])
    job.report(step, total=ms.ops.AllReduce()(ms.Tensor([1.0], ms.float32)))
