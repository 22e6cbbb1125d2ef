"""Card use, from stand-ins for the vendors' tools."""

import pytest
from stand_in_machine import Machine, npu_info

from ranklaunch.agent.host.cards import CardMeter


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("cell", "percent", "mib"),
    [
        ("82      0    / 0        30759/ 32768", 82, 30759),
        ("0       1867 / 15077    0    / 32768", 0, 0),
        ("7       1400 / 21527", 7, 1400),
        ("-       0    / 0        3200 / 65536", None, 3200),
    ],
)
def test_an_npus_use_is_read_in_each_layout(machine, cell, percent, mib):
    table = npu_info([(5, "Ascend910", "OK", "1  11", "NA")], column="Phy-ID")
    machine.tool("npu-smi", {"info": table.replace("0  10000/ 65536", cell)})
    meter = CardMeter("ascend", machine.env)
    assert (
        meter.read([11])
        == meter.read([11])
        == {11: {"card_percent": percent, "card_memory_bytes": mib << 20}}
    )


def test_all_gpus_are_read_with_one_call(machine, tmp_path):
    answer = r"0, 97 %%, 512 MiB\n1, [N/A], [N/A]\n"
    machine.script("nvidia-smi", f"echo >> {tmp_path}/calls; printf '{answer}'")
    assert CardMeter("gpu", machine.env).read([0, 1]) == {
        0: {"card_percent": 97, "card_memory_bytes": 512 << 20},
        1: {"card_percent": None, "card_memory_bytes": None},
    }
    assert (tmp_path / "calls").read_text() == "\n"


def test_a_tool_that_keeps_failing_is_left_alone(machine, tmp_path):
    machine.script("nvidia-smi", f"echo >> {tmp_path}/calls; exit 1")
    meter = CardMeter("gpu", machine.env)
    assert [meter.read([0])[0]["card_percent"] for _ in range(10)] == [None] * 10
    assert (tmp_path / "calls").read_text() == "\n" * 3
