"""The `launch` command with its agent in its own process: `python -m simulation.launch ARGS`."""

from unittest import mock

from ranklaunch.cli.main import main
from simulation.in_process import InProcessCluster

with mock.patch("ranklaunch.driver.loop.RayCluster", InProcessCluster):
    main()
