"""The `launch` command with its agent in its own process: `python -m simulation.launch ARGS`."""

import os
from unittest import mock

from ranklaunch.cli.main import main
from ranklaunch.cluster.interface import Target
from ranklaunch.driver.loop import drive
from ranklaunch.spec.model import JobSpec
from ranklaunch.store.writer import RunWriter
from simulation.in_process import InProcessCluster


def _fork_driver(spec: JobSpec, writer: RunWriter, target: Target) -> None:
    """A new process would use Ray."""
    if not os.fork():
        for descriptor in (1, 2):
            os.dup2(os.open(writer.run.driver_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
        try:
            drive(spec, writer, target)
        finally:
            os._exit(0)


with (
    mock.patch("ranklaunch.driver.loop.RayCluster", InProcessCluster),
    mock.patch("ranklaunch.driver.doctor.RayCluster", InProcessCluster),
    mock.patch("ranklaunch.api.jobs.start_detached", _fork_driver),
):
    main()
