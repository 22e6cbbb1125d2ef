"""A driver in a process of its own: one that outlives the command, or one that is replaced if it dies."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO

import ranklaunch
from ranklaunch.cluster.interface import Target
from ranklaunch.spec.model import JobSpec
from ranklaunch.store.run import LIVE_STATES, RunFolder
from ranklaunch.store.writer import RunWriter

# Without -m, whose search path would begin in the user's folder. Slurm's warning must not kill it early.
_PROGRAM = (
    "import signal, sys; signal.signal(signal.SIGUSR1, signal.SIG_IGN); sys.path[:1] = sys.argv[1:]; "
    f"from {__name__} import main; main()"
)


def start_detached(spec: JobSpec, writer: RunWriter, target: Target) -> None:
    with open(writer.run.driver_log, "ab") as log:
        driver = _start(spec, writer, target, log, is_kept=False, takes_over=False)
    threading.Thread(target=driver.wait, daemon=True).start()  # a notebook must not gather zombies
    assert driver.stdin is not None
    driver.stdin.close()


def keep_a_driver(spec: JobSpec, writer: RunWriter, target: Target, takes_over: bool) -> None:
    """To the run's end. One that dies is followed by another, which decides whether the run goes on."""
    signals: list[int] = []
    driver: subprocess.Popen[bytes] | None = None

    def pass_on(number: int, _: object) -> None:
        signals.append(number)
        if driver:
            driver.send_signal(number)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, pass_on)
    for _ in range(spec.retry.max + spec.node_losses + 2):  # the last only writes that the budget is spent
        driver = _start(spec, writer, target, None, is_kept=True, takes_over=takes_over)
        with driver:
            driver.wait()
        if driver.returncode >= 0 or signals or writer.run.stored_status()["state"] not in LIVE_STATES:
            return
        takes_over = True


def _start(
    spec: JobSpec, writer: RunWriter, target: Target, log: IO[bytes] | None, **manner: bool
) -> subprocess.Popen[bytes]:
    """The lock is shared, so the run never looks lost. The spec goes by pipe: it may hold secrets."""
    order = {
        "spec": spec.model_dump(),
        "run": str(writer.run.path),
        "lock": writer.lock,
        "target": dataclasses.asdict(target),
    }
    home = str(Path(ranklaunch.__file__).parent.parent)  # on a Ray head, it is not installed
    driver = subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, *(home for first in sys.path[:1] if first == home)],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        pass_fds=[writer.lock],
        start_new_session=True,
    )
    assert driver.stdin is not None
    with contextlib.suppress(BrokenPipeError):  # it has died already
        driver.stdin.write(json.dumps(order | manner).encode() + b"\n")
        driver.stdin.flush()
    return driver


def _end_with_the_keeper() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    from ranklaunch.driver.loop import drive

    order = json.loads(sys.stdin.readline())
    writer = RunWriter(RunFolder(Path(order["run"])), inherited_lock=order["lock"])
    if order["is_kept"]:
        threading.Thread(target=_end_with_the_keeper, daemon=True).start()
        writer.mend()
    spec, target = JobSpec.model_validate(order["spec"]), Target(**order["target"])
    sys.exit(drive(spec, writer, target, order["takes_over"])["exit_code"])
