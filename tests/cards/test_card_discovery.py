import json
import time

import pytest

from cards.stand_in_machine import SLEEP, Machine, a3_npus, npu_info, plain_npus
from ranklaunch.agent.host.cards import ascend_cards, card_addresses, gpu_cards, system
from ranklaunch.errors import InputError


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def column(cards, key):
    return [card[key] for card in cards]


def test_a_machine_without_cards(machine):
    assert ascend_cards(machine.env) == gpu_cards(machine.env) == ascend_cards({}) == []


def test_a_container_counts_its_cards_from_zero_whatever_the_mask(machine):
    rows = [(4, "910B3", "OK", "0", "0000:C1:00.0"), (6, "910B3", "Alarm", "0", "0000:02:00.0")]
    machine.tool("npu-smi", {"info": npu_info(rows, [(6, 0, 41, "python"), (6, 0, 42, "")])})
    machine.near("0000:c1:00.0", "0-2,48")
    cards = ascend_cards({**machine.env, "ASCEND_RT_VISIBLE_DEVICES": "1"})
    assert json.loads(json.dumps(cards)) == cards
    assert column(cards, "logical") == [0, 1]
    assert column(cards, "physical") == [4, 6]
    assert column(cards, "chip") == ["910B3", "910B3"]
    assert column(cards, "health") == ["OK", "Alarm"]
    assert column(cards, "cpus") == [[0, 1, 2, 48], []]
    assert column(cards, "holders") == [[], ["pid 41 (python)", "pid 42"]]


def test_each_die_of_an_a3_is_a_card(machine):
    machine.tool("npu-smi", a3_npus())
    cards = ascend_cards(machine.env)
    assert column(cards, "physical") == [8, 9, 10, 11]
    assert column(cards, "super_device_id") == ["1008", "1009", "1010", "1011"]
    assert column(cards, "super_pod_id") == ["3"] * 4
    assert column(cards, "holders") == [[], [], [], ["pid 77 (train)"]]


def test_only_an_a3_is_asked_for_its_super_pod(machine):
    machine.tool("npu-smi", {**plain_npus("910B3", [0]), "info -t spod-info -i 0 -c 0": "SDID : 1"})
    assert column(ascend_cards(machine.env), "super_device_id") == [None]


MAPPING = """
    NPU ID    Chip ID    Chip Logic ID    Chip Phy-ID    Chip Name
    1         0          1                2              Ascend 910B1
    1         1          -                -              Mcu
    2         0          0                3              Ascend 910B1
"""


@pytest.mark.parametrize("info", [plain_npus("910B1", [1, 2]), {}])
def test_the_mapping_gives_ids(machine, info):
    machine.tool("npu-smi", {**info, "info -m": MAPPING})
    found = [(card["logical"], card["physical"], card["chip"]) for card in ascend_cards(machine.env)]
    assert found == [(0, 3, "910B1"), (1, 2, "910B1")]


@pytest.mark.parametrize(("listed", "mounted"), [([1, 4], [0, 1]), ([0, 1, 2, 3], [2, 3])])
def test_device_files_correct_the_npu_numbers(machine, listed, mounted):
    machine.tool("npu-smi", plain_npus("910A", listed))
    machine.mount(*(f"davinci{card}" for card in mounted))
    assert column(ascend_cards(machine.env), "physical") == mounted


@pytest.mark.parametrize("body", ["exit 3", r"printf '\377 | a | b | c'", f"{SLEEP} 30; :"])
def test_a_broken_tool_falls_back_to_device_files(machine, monkeypatch, body):
    monkeypatch.setattr(system, "TIME_LIMIT_S", 0.1)
    machine.script("npu-smi", body)
    machine.script("nvidia-smi", body)
    machine.mount("davinci10", "davinci2", "davinci_manager", "nvidia3", "nvidiactl")
    started = time.monotonic()
    assert column(ascend_cards(machine.env), "physical") == [2, 10]
    assert [(card["logical"], card["physical"]) for card in gpu_cards(machine.env)] == [(0, 3)]
    assert time.monotonic() - started < 10


def test_a_tool_is_found_in_its_usual_place_and_gets_the_environment(machine, monkeypatch):
    monkeypatch.setattr(system, "USUAL_FOLDERS", (str(machine.bin),))
    machine.script("hccn_tool", 'echo "ipaddr:$ANSWER"')
    assert card_addresses(str(machine.dev / "absent"), [0], {"ANSWER": "10.0.0.1"}) == {0: "10.0.0.1"}


def test_gpus(machine):
    machine.tool(
        "nvidia-smi",
        {
            "--query-gpu=index,uuid,pci.bus_id,name --format=csv,noheader": (
                "0, GPU-aa, 00000000:3B:00.0, Tesla V100\n1, GPU-bb, [N/A], Tesla V100\n"
            ),
            "--query-compute-apps=gpu_uuid,pid,process_name --format=csv,noheader": (
                "GPU-bb, 7, /opt/a,b/python\nGPU-bb, 8, [Not Found]\n"
            ),
        },
    )
    machine.near("0000:3b:00.0", "4-5")
    cards = gpu_cards(machine.env)
    assert column(cards, "uuid") == ["GPU-aa", "GPU-bb"]
    assert column(cards, "chip") == ["Tesla V100"] * 2
    assert column(cards, "cpus") == [[4, 5], []]
    assert column(cards, "holders") == [[], ["pid 7 (python)", "pid 8"]]


def test_addresses_come_from_the_file_then_from_the_tool(machine, tmp_path):
    conf = tmp_path / "hccn.conf"
    conf.write_text(
        "address_1=10.0.0.1\narp_1=-i eth1 -s 10.9.9.9\naddress_10=10.0.0.10\naddress_2=0.0.0.0\n"
    )
    machine.tool(
        "hccn_tool",
        {
            "-i 1 -ip -g": "ipaddr:10.9.9.1\n",
            "-i 2 -ip -g": "ipaddr:10.0.0.2\nnetmask:255.255.255.0\n",
            "-i 3 -ip -g": "ipaddr:0.0.0.0\n",
            "-i 3 -ip -inet6 -g": "ipv6_address:fd00::3\nprefix_length:64\n",
            "-i 4 -ip -g": "ipaddr:none\n",
        },
    )
    found = card_addresses(str(conf), [1, 2, 3, 4, 10], machine.env)
    assert found == {1: "10.0.0.1", 2: "10.0.0.2", 3: "fd00::3", 10: "10.0.0.10"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_edited_by_hand(machine, tmp_path, encoding):
    conf = tmp_path / "hccn.conf"
    text = ' Address_0 = "10.0.0.1" # left\r\n#address_1=10.0.0.2\r\n\r\naddress_0=10.0.0.1'
    conf.write_bytes(text.encode(encoding))
    assert card_addresses(str(conf), [0, 1], machine.env) == {0: "10.0.0.1"}


@pytest.mark.parametrize(
    ("line", "message"),
    [("address_1=10.0.0", "not an IP address"), ("address_0=10.0.0.2", "but 10.0.0.1 on line 1")],
)
def test_a_bad_address_is_named_by_line(machine, tmp_path, line, message):
    conf = tmp_path / "hccn.conf"
    conf.write_text(f"address_0=10.0.0.1\n{line}\n")
    with pytest.raises(InputError, match=f"hccn.conf:2: .*{message}"):
        card_addresses(str(conf), [0], machine.env)
