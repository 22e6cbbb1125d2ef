"""A sweep over a user's recipe imports it twice, not once for each override."""

import psutil
import pytest

from ranklaunch.api import Spec
from ranklaunch.errors import InputError

RECIPE = """
import os
from dataclasses import dataclass
from ranklaunch_worker.train import Recipe, TrainParams

print("noise on stdout")
with open("imports.txt", "a") as file:
    print(os.getpid(), file=file)

@dataclass(frozen=True)
class Own(TrainParams):
    width: int = 8

class Net(Recipe):
    Params = Own

Net.__abstractmethods__ = frozenset()
"""


def importers(folder):
    return [int(pid) for pid in (folder / "imports.txt").read_text().split()]


def test_a_sweep_is_checked_by_one_process_until_the_code_changes(tmp_path):
    (tmp_path / "net.py").write_text(RECIPE)
    spec = Spec(recipe="net:Net", workdir=tmp_path)  # no fixture: pytest's variables change after one
    assert not psutil.pid_exists(importers(tmp_path)[0])  # one check alone leaves nothing running
    for width in range(5):
        assert spec.override({"params.width": width}).to_dict()["params"] == {"width": width}
    with pytest.raises(InputError, match=r"params\.width: must be a whole number"):
        spec.override({"params.width": "wide"})
    assert len(importers(tmp_path)) == 2

    (tmp_path / "net.py").write_text(RECIPE.replace("width", "depth"))
    with pytest.raises(InputError, match=r"params\.width: "):
        spec.override({"params.width": 1})
    assert [psutil.pid_exists(pid) for pid in importers(tmp_path)] == [False, False, True]

    with pytest.raises(InputError, match="no module absent"):
        spec.override({"recipe": "absent:Net"})
    assert not any(map(psutil.pid_exists, importers(tmp_path)))
