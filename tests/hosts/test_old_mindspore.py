"""The ranks in a vendor's environment.

OLD_MINDSPORES="2.0.0 2.7.0" tries others than the oldest too, once scripts/setup-old-mindspore has made them.
"""

import os

import pytest
from network import Network

from harness import BIN

pytestmark = [pytest.mark.cluster, pytest.mark.in_process]


@pytest.fixture(autouse=True)
def on_a_host(project):
    """MindSpore 2.0 needs an address besides loopback."""
    with Network() as network:
        project.prefix = network.add_host("a").prefix
        yield


@pytest.mark.parametrize("version", os.environ.get("OLD_MINDSPORES", "2.0.0").split())
def test_an_unchanged_script_survives_a_kill_and_the_doctor_reduces(project, version):
    spec = project.spec(
        "as_in_the_zoo.py",
        run="python as_in_the_zoo.py",
        python=str(BIN.parent / f"mindspore-{version}/bin/python"),
        checkpoints={"every": 8},
        retry={"max": 1},
    )
    project.launch(spec, "--run-dir", "plain", "--set", "env.UNDISTURBED=1")
    console = project.launch(spec, "--run-dir", "struck").stderr
    assert "attempt 2: starting rank 0-1 from the checkpoint of step" in console
    warnings = [line for line in console.splitlines() if "WARNING:" in line]
    assert all("get_rank() differs from RANK_ID" in line for line in warnings)
    assert bool(warnings) == ("renumbered True" in project.output(0, "struck"))
    assert "imports the framework itself" not in console
    status = project.status("struck")
    assert (status["versions"]["MindSpore"], status["replicas"], status["step"]) == (version, "identical", 40)
    assert (
        len({project.output(0, run).partition("weights ")[2][:400] or run for run in ("plain", "struck")})
        == 1
    )
    assert "got the right sum" in project.launch("doctor", spec).stdout
