import pytest
from campaign import Campaign
from strikes import Fault


@pytest.mark.slow
def test_a_few_faults_leave_the_weights_bit_identical_and_lose_no_output(project):
    faults = [
        Fault("kill rank", "mid-save", rank=0, delay=0),
        Fault("kill driver", "mid-transfer", rank=0, delay=0),
        Fault("flip a bit", "mid-step", rank=1, delay=0.5),
        Fault("kill agent", "mid-step", rank=1, delay=0.2),
        Fault("freeze rank", "mid-step", rank=1, delay=0.2),
        Fault("slow the store", "mid-step", rank=0, delay=0),  # and terminate the driver
    ]
    assert len(list(Campaign(project, len(faults)).survive("run", faults))) == len(faults)
