"""Keeps one node of a private Ray alive for as long as the driver is, and removes every trace after.

It talks in JSON lines on its standard input and output, so it works alike as a child of the driver
and behind ssh: it reports what is installed, waits for the order to start, reports the address, and
then leaves when its input ends or, given a lease, falls silent.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ranklaunch.node import cards, guard

_LONGEST_RAY_FOLDER = 36  # Ray adds some 70 bytes, and a socket's path may have 107
_OBJECT_STORE_BYTES = 400 << 20  # only chunks in transit live there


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
        command, env = _ray_start(order, ray_folder), _ray_environment(order, folder)
        starter = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    while starter.poll() is None:
        if select.select([0], [], [], 0.02)[0] and not os.read(0, 4096):
            return
    if starter.returncode:
        _tell(error=log.read_text(errors="replace")[-2000:])
        return
    _tell(address=order["head"] or (ray_folder / "ray_current_cluster").read_text().strip())
    while select.select([0], [], [], order["lease"])[0] and os.read(0, 4096) and guard.has_children():
        pass


def _ray_start(order: dict[str, Any], ray_folder: Path) -> list[str]:
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
    command += [f"--node-ip-address={order['address']}", f"--temp-dir={ray_folder}"]
    command += [f"--object-store-memory={_OBJECT_STORE_BYTES}", "--include-log-monitor=false"]
    # Port 0 is any free one, so that several private clusters can share a machine.
    command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    if order["head"]:
        command.append(f"--address={order['head']}")
    else:
        command += ["--head", "--port=0", "--include-dashboard=false", "--no-monitor"]
        if importlib.util.find_spec("grpc"):  # only then does Ray start that server, or take this option
            command.append(f"--ray-client-server-port={_free_port()}")
    if not order["takes_ranks"]:
        return [*command, "--num-cpus=0", "--num-gpus=0", '--resources={"NPU": 0}']
    npus = _usable(cards.ascend_cards(os.environ), "ASCEND_RT_VISIBLE_DEVICES")
    gpus = _usable(cards.gpu_cards(os.environ), "CUDA_VISIBLE_DEVICES")
    return [*command, f"--num-gpus={gpus}", f"--resources={json.dumps({'NPU': npus})}"]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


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
