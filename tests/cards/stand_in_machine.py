"""A made-up machine: stand-ins for the vendors' tools on PATH, and its own /dev and /sys."""

import shlex
import shutil

from ranklaunch.agent.host.cards import system


class Machine:
    def __init__(self, folder, monkeypatch):
        self.bin, self.dev, self.pci = folder / "bin", folder / "dev", folder / "pci"
        for path in (self.bin, self.dev, self.pci):
            path.mkdir()
        self.env = {"PATH": str(self.bin)}
        monkeypatch.setenv("PATH", str(self.bin))
        monkeypatch.setattr(system, "DEV", self.dev)
        monkeypatch.setattr(system, "PCI_DEVICES", self.pci)
        monkeypatch.setattr(system, "USUAL_FOLDERS", ())

    def script(self, name, body):
        (self.bin / name).write_text(f"#!/bin/sh\n{body}\n")
        (self.bin / name).chmod(0o755)

    def tool(self, name, answers):
        """A tool that prints answers[its arguments], and fails for any others."""
        cases = [f"{shlex.quote(asked)}) printf %s {shlex.quote(text)};;" for asked, text in answers.items()]
        self.script(name, "\n".join(['case "$*" in', *cases, "*) exit 1;;", "esac"]))

    def mount(self, *names):
        for name in names:
            (self.dev / name).touch()

    def near(self, bus_id, cpulist):
        (self.pci / bus_id).mkdir()
        (self.pci / bus_id / "local_cpulist").write_text(cpulist + "\n")


SLEEP = shutil.which("sleep")


def npu_info(chips, processes=(), column=""):
    """The output of `npu-smi info` for rows of (npu, name, health, chip and second column, bus id)."""
    rule = "+======+======+======+"
    lines = [rule, "| npu-smi 25.0    Version: 25.0 |", rule]
    lines += ["| NPU  Name | Health | Power(W) Temp(C) |", f"| Chip  {column} | Bus-Id | AICore(%) HBM(MB) |"]
    for npu, name, health, lower, bus_id in chips:
        lines += [
            rule,
            f"| {npu}  {name} | {health} | 90.5  40 |",
            f"| {lower} | {bus_id} | 0  10000/ 65536 |",
        ]
    lines += [rule, "| NPU  Chip | Process id | Process name | Process memory(MB) |", rule]
    lines += [f"| {npu}  {chip} | {pid} | {name} | 900 |" for npu, chip, pid, name in processes]
    return "\n".join([*lines, "| No running processes found in NPU 9 |", rule, ""])


def plain_npus(name, ids):
    return {"info": npu_info([(npu, name, "OK", "0", "NA") for npu in ids])}


def a3_npus():
    """NPUs 4 and 5 of an A3 server: physical ids 8 to 11."""
    dies = [(npu, chip, 2 * npu + chip) for npu in (4, 5) for chip in (0, 1)]
    rows = [(npu, "Ascend910", "OK", f"{chip}  {physical}", "NA") for npu, chip, physical in dies]
    answers = {"info": npu_info(rows, [(5, 1, 77, "train")], column="Phy-ID")}
    for npu, chip, physical in dies:
        answers[f"info -t spod-info -i {npu} -c {chip}"] = (
            f"\tSDID           : {1000 + physical}\n\tSuper Pod Size : 48\n\tSuper Pod ID   : 3\n"
        )
    return answers
