"""`launch SPEC --dry-run`, on a made-up machine."""

import json
import os
import sys
from pathlib import Path

import pytest

from cards.stand_in_machine import Machine, plain_npus
from ranklaunch.cli.main import main


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in os.environ:
        if name.startswith(("RAY_", "MA_", "LAUNCH_")) or name.endswith("_VISIBLE_DEVICES"):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    return Machine(tmp_path, monkeypatch)


@pytest.fixture
def dry_run(machine, monkeypatch, capsys):
    def dry_run(text):
        Path("job.yaml").write_text(text)
        monkeypatch.setattr(sys, "argv", ["launch", "job.yaml", "--dry-run"])
        main()
        assert not Path("runs").exists()
        return capsys.readouterr()

    return dry_run


def devices(out):
    table = json.loads(out.partition("rank table:\n")[2])
    return [tuple(device.values()) for server in table["server_list"] for device in server["device"]]


def test_cpu(dry_run):
    out, err = dry_run("run: a ${params.x}\nparams: {x: 1e-4, y: 1}\nresources: {ranks_per_node: 2}")
    assert out.startswith("job: 2 rank(s) on 1 node(s), device cpu (MCCL)")
    assert out.count("command: bash -c 'a 1e-4'") == 2 and out.count("MS_ROLE=MS_SCHED") == 1
    assert out.endswith("rank table: none\n") and "RANK_TABLE_FILE" not in out
    assert "no Ascend card or GPU" in err and "params.y has no effect" in err


def test_ascend_in_a_container(dry_run, machine):
    machine.mount(*(f"davinci{n}" for n in range(4, 8)))
    Path("hccn.conf").write_text("address_5=192.0.2.5\naddress_7=192.0.2.7\n")
    spec = "run: a\nascend: {hccn_conf: hccn.conf}\nresources: {devices: %s}"
    out, _ = dry_run(spec % [1, 3])
    assert devices(out) == [("5", "192.0.2.5", "0"), ("7", "192.0.2.7", "1")]
    assert out.count("ASCEND_RT_VISIBLE_DEVICES=1,3\n") == 2
    assert devices(dry_run(spec % [0]).out) == [("4", "0")]  # one server needs no address


def test_a_mask_that_hides_every_card_means_cpu(dry_run, machine, monkeypatch):
    machine.mount("nvidia0")
    assert "device gpu (NCCL)" in dry_run("run: a").out
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "device cpu (MCCL)" in dry_run("run: a").out
    assert "device cpu (gloo)" in dry_run("run: a\nframework: torch").out


def test_several_nodes(dry_run, machine, monkeypatch):
    machine.tool("npu-smi", plain_npus("910A", range(8)))
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "3,4,5")
    Path("hccn.conf").write_text("address_3=192.0.2.3\naddress_4=192.0.2.4\n")
    out, _ = dry_run("run: a\nascend: {hccn_conf: hccn.conf}\nresources: {nodes: 2, ranks_per_node: 2}")
    assert devices(out) == [
        ("3", "192.0.2.3", "0"),
        ("4", "192.0.2.4", "1"),
        ("0", "<address of card 0 on node 1>", "2"),
        ("1", "<address of card 1 on node 1>", "3"),
    ]
    assert out.count("MS_SCHED_HOST=<address of node 0>") == 5


def test_what_is_assumed_is_said(dry_run):
    _, err = dry_run("run: a\nsetup: b\nresources: {device: ascend}\nascend: {hccn_conf: gone.conf}")
    assert "setup is not run" in err and "are assumed" in err and "gone.conf does not exist" in err


def test_secrets(dry_run):
    out, err = dry_run(
        "run: a hunter2 ${params.x}\nparams: {x: a hunter2}\nenv: {TOKEN: hunter2, SK: zq, A: no}"
    )
    assert "hunter2" not in out + err
    assert all(f"  {line}\n" in out for line in ("TOKEN=<secret TOKEN>", "SK=<secret SK>", "A=no"))
