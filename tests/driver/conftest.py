import pytest

from simulation.clock import run_in_no_time
from simulation.made_up import Job

TWO_NODES = {"nodes": 2, "ranks_per_node": 2}


@pytest.fixture
def drive(tmp_path):
    def drive(program, spare=0, **spec):
        drive.job = Job(tmp_path, {"resources": TWO_NODES} | spec, program, spare)
        drive.run = drive.job.run
        return run_in_no_time(drive.job.drive())

    return drive
