"""The oldest Ray that may be installed. Our lean start does not fit it, so `ray start` is used."""

import re

import pytest

from harness import BIN, ROOT

pytestmark = pytest.mark.cluster


def test_two_ranks_train_and_restart_and_leave_nothing(project):
    [version] = set(re.findall(r'"ray>=([\d.]+),', (ROOT / "pyproject.toml").read_text()))
    project.env["PYTHONPATH"] = str(BIN.parent / f"ray-{version}")
    command = "python model_train.py --save --epochs 3 --crash-in-epoch 2 --pretrained ${checkpoint.file}"
    spec = project.spec("model_train.py", run=command, retry={"max": 1}, checkpoints={"watch": "ckpt/*.ckpt"})
    done = project.launch(spec)
    status = project.status()
    assert (status["versions"]["Ray"], status["attempts"], status["replicas"]) == (
        f"{version}.0",
        2,
        "identical",
    )
    assert "has no tokens" in done.stderr
    assert (project.processes(), list(project.temp.iterdir())) == ([], [])
