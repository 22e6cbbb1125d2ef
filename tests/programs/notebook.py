"""A sweep as a notebook runs it: inside a running loop, in threads, and with an interrupt."""

import asyncio
import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from ranklaunch import api


def state_of_the_process():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    return dict(os.environ), handlers


def interrupt_at_a_step():
    while not (os.path.exists("long/run.json") and api.open_run("long").status()["step"]):
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGINT)


async def cells():
    before, found = state_of_the_process(), {}
    base = api.Spec(
        name="sweep",
        run="python stepper.py --steps ${params.steps}",
        params={"steps": 10**9},
        framework="none",
    )
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(api.run, [base.override({"params.steps": steps}) for steps in (5, 10)]))
    found["sweep"] = [
        [run.status()["overrides"], run.curve("loss"), run.checkpoint().name, run.logs(0)[-1]["text"]]
        for run in runs
    ]
    found["listed"] = sorted(run.id for run in api.list_runs()) == sorted(run.id for run in runs)
    found["report"] = str(api.write_report(runs, "out/sweep.html"))

    threading.Thread(target=interrupt_at_a_step, daemon=True).start()
    try:
        api.run(base, run_dir="long")
    except KeyboardInterrupt:
        found["interrupted"] = api.open_run("long").status()
    found["resumed"] = api.open_run("long").resume({"params.steps": found["interrupted"]["step"] + 5}).wait()
    found["untouched"] = state_of_the_process() == before and "ray" not in sys.modules
    print(json.dumps(found))


signal.signal(signal.SIGINT, signal.default_int_handler)
asyncio.new_event_loop().run_until_complete(cells())
