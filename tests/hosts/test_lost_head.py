"""A Ray head that is lost with its disk, and comes back empty."""

import psutil
import pytest
from network import Network
from test_ray_jobs import HEAD_PYTHON

from harness import wait_until

pytestmark = pytest.mark.cluster


def test_a_job_outlives_its_driver_and_then_its_head(project, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    run = "python stepper.py --steps 100000 --every 50"
    retry = {"max": 1, "node_losses": 1}
    spec = project.spec("stepper.py", ranks=1, run=run, framework="none", storage=str(store), retry=retry)
    with Network() as network:
        head, laptop = network.add_host("a", hidden=[project.folder]), network.add_host("b")
        options = ("--include-dashboard=true", "--dashboard-host=0.0.0.0")
        project.prefix = laptop.prefix

        def mirrored(condition):
            def matching():
                found = [project.status(f"file://{file.parent}") for file in store.glob("*/run.json")]
                return next(filter(condition, found), None)

            return wait_until(matching, "the mirror shows it")

        with head.ray_node(*options, python=HEAD_PYTHON) as ray:
            project.env |= ray.client_env
            waiting = project.start("submit", spec, "--to", f"http://{head.address}:8265", "--wait")
            first = mirrored(lambda status: status["checkpoints"])
            psutil.Process(first["driver"]["pid"]).kill()
            saved = first["checkpoints"][-1]["step"]
            second = mirrored(lambda s: s["attempts"] == 2 and s["checkpoints"][-1]["step"] > saved + 500)
            head.kill_everything()
        with head.ray_node(*options, python=HEAD_PYTHON, token=ray.client_env["RAY_AUTH_TOKEN"]):
            mirrored(lambda status: status["attempts"] == 3 and status["ranks"][0]["step"])
            project.launch("stop", first["id"])
            console = project.finish(waiting, 143)
        status = mirrored(lambda status: status["state"] == "stopped")
    assert status["restarts"] == {"driver_lost": 2}
    resumed = [int(line.split()[-1]) for line in console.splitlines() if "attempt 3: starting" in line]
    assert resumed[0] >= second["checkpoints"][-1]["step"]
