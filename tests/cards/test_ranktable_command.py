import socket
from pathlib import Path

import pytest
from click.testing import CliRunner

from cards.stand_in_machine import Machine, a3_npus, plain_npus
from ranklaunch.cli import ranktable
from ranklaunch.errors import InputError
from ranklaunch.plan.ranktable import Device, Server, make_table, parse_table


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ranktable, "DEFAULT_HCCN_CONF", Path("hccn.conf"))
    return Machine(tmp_path, monkeypatch)


def conf(name, ids, network=0):
    Path(name).write_text("".join(f"address_{card}=10.0.{network}.{card + 1}\n" for card in ids))


def launch(line):
    result = CliRunner().invoke(ranktable.command, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def made(line):
    return parse_table(launch(f"make {line}").stdout, "stdout")


def test_make_describes_this_machine(machine):
    machine.tool("npu-smi", plain_npus("910B3", [4, 5]))
    machine.tool("hccn_tool", {"-i 5 -ip -g": "ipaddr:10.0.9.9"})
    conf("hccn.conf", range(5))
    devices = (Device(4, 0, "10.0.0.5"), Device(5, 1, "10.0.9.9"))
    assert made("").servers == (Server(socket.gethostname(), devices),)


def test_make_for_a_super_pod(machine):
    machine.tool("npu-smi", a3_npus())
    conf("other.conf", range(16))
    table = made("--form 1.2 --hccn-conf other.conf --server-id 172.16.0.1 --devices 11,9")
    devices = (Device(9, 0, "10.0.0.10", "1009"), Device(11, 1, "10.0.0.12", "1011"))
    assert table.servers == (Server("172.16.0.1", devices, ("172.16.0.1",), "3"),)


def test_make_goes_by_the_file_where_no_card_shows():
    conf("hccn.conf", [10, 2])
    assert [device.device_id for device in made("").servers[0].devices] == [2, 10]


@pytest.mark.parametrize(
    ("form", "output", "named"),
    [("1.0", "t.json", "version 1.0"), ("group_list", "-o t.json", "group_list form")],
)
def test_make_for_several_servers_then_check(form, output, named):
    conf("b.conf", range(8), 1)
    conf("a.conf", range(8), 2)
    assert (
        launch(f"make {output} --form {form} --server b=b.conf --server a=a.conf --devices 4-7").stdout == ""
    )
    assert launch("check t.json --chip 910A").stdout == f"t.json: valid, {named}, 8 ranks on 2 servers\n"
    assert parse_table(Path("t.json").read_text(), "t").servers[1].devices[0] == Device(4, 4, "10.0.2.5")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--server-id n1", "n1: no address for card 7 .*hccn_tool -i 7"),
        ("--server n2=hccn.conf --devices 6-7", "n2: no address for card 7"),
        ("--server a=hccn.conf --server b=hccn.conf", "duplicate address"),
        ("--server a", "expected ID=HCCN_CONF"),
        ("--server a=hccn.conf --server-id b", "Leave them out"),
        ("--hccn-conf absent.conf", "cannot read absent.conf"),
        ("--devices 3-4", "within 0-3"),
        ("--devices 8", "has no card 8"),
        ("--devices 3-1", "cannot read '3-1'"),
        ("--devices 0-1,1", "named twice"),
        ("-o other.json", "either FILE or -o"),
    ],
)
def test_a_failed_make_leaves_the_output_alone(machine, line, message):
    machine.tool("npu-smi", plain_npus("910A", range(8)))
    conf("hccn.conf", range(7))
    Path("t.json").write_text("old")
    with pytest.raises(InputError, match=message):
        launch(f"make t.json {line}")
    assert Path("t.json").read_text() == "old"


def test_make_without_any_card():
    with pytest.raises(InputError, match="no Ascend card"):
        launch("make")


@pytest.mark.parametrize(
    ("target", "message"), [("hccn.conf", "addresses come from"), ("no/t", "cannot write")]
)
def test_make_refuses_a_bad_output(target, message):
    conf("hccn.conf", [0])
    with pytest.raises(InputError, match=message):
        launch(f"make {target}")


def test_check_refuses_an_initializing_table():
    Path("t.json").write_text('{"status": "initializing"}')
    with pytest.raises(InputError, match="not usable yet"):
        launch("check t.json")


def test_check_for_a_chip():
    Path("t.json").write_text(make_table([Server("a", (Device(0, 0),))]).text())
    assert launch("check t.json --chip 910B3").stderr == ""
    assert "no layout rules" in launch("check t.json --chip 310P3").stderr
    with pytest.raises(InputError, match="a: no address for card 0"):
        launch("check t.json --chip 910A")
