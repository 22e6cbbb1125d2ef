"""Keeps one node of a private Ray alive for as long as the driver is, and removes every trace after.

It talks in JSON lines on its standard input and output, so it works alike as a child of the driver
and behind ssh: it reports what is installed, waits for the order to start, reports the address, and
then leaves when its input ends or, given a lease, falls silent.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import platform
import select
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ranklaunch.node import cards, guard

_LONGEST_RAY_FOLDER = 36  # Ray adds some 70 bytes, and a socket's path may have 107


def main(folder: str) -> None:
    guard.adopt_orphans()
    ray_folder = folder
    try:
        _tell(ray=_ray_version(), python=platform.python_version(), ssh=os.environ.get("SSH_CONNECTION", ""))
        if line := sys.stdin.buffer.readline():
            order = json.loads(line)
            if len(os.fsencode(folder)) > _LONGEST_RAY_FOLDER:
                ray_folder = tempfile.mkdtemp(prefix="ranklaunch-", dir="/tmp")
            _serve(order, Path(folder), Path(ray_folder))
    finally:
        guard.end_descendants()
        for path in (folder, ray_folder):
            shutil.rmtree(path, ignore_errors=True)


def _serve(order: dict[str, Any], folder: Path, ray_folder: Path) -> None:
    log = folder / "ray-start.log"
    with open(log, "wb") as output:
        command, env = _ray_start(order, folder, ray_folder), _ray_environment(order, folder)
        starter = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    while starter.poll() is None:
        if select.select([0], [], [], 0.02)[0] and not os.read(0, 4096):
            return
    if starter.returncode:
        _tell(error=log.read_text(errors="replace")[-2000:])
        return
    _tell(address=(folder / "address").read_text())
    while select.select([0], [], [], order["lease"])[0] and os.read(0, 4096) and guard.has_children():
        pass


def _ray_start(order: dict[str, Any], folder: Path, ray_folder: Path) -> list[str]:
    offer: dict[str, Any] = {"num_cpus": 0, "num_gpus": 0, "resources": {"NPU": 0}}
    if order["takes_ranks"]:
        npus = _usable(cards.ascend_cards(os.environ), "ASCEND_RT_VISIBLE_DEVICES")
        gpus = _usable(cards.gpu_cards(os.environ), "CUDA_VISIBLE_DEVICES")
        offer = {"num_gpus": gpus, "resources": {"NPU": npus}}
    node = {"head": order["head"], "address": order["address"], "offer": offer}
    node |= {"folder": str(ray_folder), "address_file": str(folder / "address")}
    return [sys.executable, str(folder / "code" / "ray_node.py"), json.dumps(node)]


def _usable(found: list[cards.Card], mask_name: str) -> int:
    mask = os.environ.get(mask_name)
    if mask is None:
        return len(found)
    names = [str(card["logical"]) for card in found]
    entries = [entry.strip() for entry in mask.split(",")]
    return min(len(found), sum(entry in names or entry.startswith(("GPU-", "MIG-")) for entry in entries))


def _ray_environment(order: dict[str, Any], folder: Path) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    # The actors' scratch folders go under ours, and so are removed with it.
    env |= order["env"] | {"TMPDIR": str(folder)}
    if not order["head"]:
        # Without this file in its HOME, a head asks cloud metadata services where it runs.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        env.setdefault("PYTHONUSERBASE", os.path.expanduser("~/.local"))
        env["HOME"] = str(folder)
    return env


def _ray_version() -> str | None:
    try:
        return importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        return None


def _tell(**fields: Any) -> None:
    with contextlib.suppress(OSError):
        os.write(1, b"\n" + json.dumps({"ranklaunch": 1, **fields}).encode() + b"\n")
