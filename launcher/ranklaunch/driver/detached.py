"""A driver in a process of its own, which outlives the command that started it."""

import dataclasses
import json
import subprocess
import sys
import threading
from pathlib import Path

from ranklaunch.cluster.interface import Target
from ranklaunch.spec.model import JobSpec
from ranklaunch.store.run import RunFolder
from ranklaunch.store.writer import RunWriter


def start_detached(spec: JobSpec, writer: RunWriter, target: Target) -> None:
    """The lock is handed over, so the run never looks lost. The spec goes by pipe: it may hold secrets."""
    order = {
        "spec": spec.model_dump(),
        "run": str(writer.run.path),
        "lock": writer.lock,
        "target": dataclasses.asdict(target),
    }
    # Without -m, whose search path would begin in the user's folder.
    program = f"import sys; del sys.path[0]; from {__name__} import main; main()"
    with open(writer.run.driver_log, "ab") as log:
        driver = subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[writer.lock],
            start_new_session=True,
        )
    threading.Thread(target=driver.wait, daemon=True).start()  # a notebook must not gather zombies
    assert driver.stdin is not None
    with driver.stdin:
        driver.stdin.write(json.dumps(order).encode())


def main() -> None:
    from ranklaunch.driver.loop import drive

    order = json.load(sys.stdin)
    writer = RunWriter(RunFolder(Path(order["run"])), inherited_lock=order["lock"])
    sys.exit(drive(JobSpec.model_validate(order["spec"]), writer, Target(**order["target"]))["exit_code"])
