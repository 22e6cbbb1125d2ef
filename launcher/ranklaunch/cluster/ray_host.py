"""Keeps one node of a private Ray alive for as long as the driver is, and removes every trace after.

It talks in JSON lines on its standard input and output, so it works alike as a child of the driver
and behind ssh: it reports what is installed, waits for the order to start, reports the address and
any death of Ray's own processes, and leaves when its input ends or, given a lease, falls silent.
"""

import contextlib
import importlib.metadata
import json
import math
import os
import platform
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from ranklaunch.agent.host import cards, scratch
from ranklaunch.agent.ranks import guard

_LONGEST_RAY_FOLDER = 36  # Ray adds some 70 bytes, and a socket's path may have 107
_SERVERS = ("gcs_server", "raylet")
_LOOK_SECONDS = 0.25
_LOG_END_BYTES = 2000  # four of them, in JSON, must fit the driver's 64 KiB for a line


class _Servers:
    """Ray's own processes on this host."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}

    def find_new_and_dead(self) -> str | None:
        for pid in guard.descendants():
            if (name := _name_and_state(pid)[0]) in _SERVERS:
                self._names[pid] = name
        return self.dead()

    def dead(self) -> str | None:
        return next((name for pid, name in self._names.items() if _name_and_state(pid)[1] in "ZX"), None)


def main(folder: str) -> None:
    guard.adopt_orphans()
    folders = [scratch.Scratch(Path(folder))]  # their janitors clear up if this process is killed
    try:
        _tell(ray=_ray_version(), python=platform.python_version(), ssh=os.environ.get("SSH_CONNECTION", ""))
        if line := sys.stdin.buffer.readline():
            if len(os.fsencode(folder)) > _LONGEST_RAY_FOLDER:
                folders.append(scratch.Scratch(Path(tempfile.mkdtemp(prefix="ranklaunch-", dir="/tmp"))))
            _serve(json.loads(line), Path(folder), folders[-1].path)
    finally:
        Path(folder, scratch.GROUP_FILE).unlink(missing_ok=True)
        guard.end_descendants()
        for each in folders:
            each.close()


def _serve(order: dict[str, Any], folder: Path, ray_folder: Path) -> None:
    log = folder / "ray-start.log"
    with open(log, "wb") as output:
        command, env = _ray_start(order, folder, ray_folder), _ray_environment(order, folder)
        starter = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    (folder / scratch.GROUP_FILE).write_text(str(starter.pid))
    servers = _Servers()
    while starter.poll() is None and not servers.find_new_and_dead():
        if select.select([0], [], [], 0.05)[0] and not os.read(0, 4096):
            return
    if dead := servers.find_new_and_dead():
        _tell(died=dead, logs=_ends_of_logs(ray_folder))
    elif starter.returncode:
        _tell(error=log.read_text(errors="replace")[-2000:], logs=_ends_of_logs(ray_folder))
    else:
        _tell(address=(folder / "address").read_text())
        _wait_for_the_end(servers, ray_folder, order["lease"] or math.inf)


def _wait_for_the_end(servers: _Servers, ray_folder: Path, lease: float) -> None:
    """Even after a server has died: the actors may live, and hold what the ranks wrote."""
    heard_at, has_told = time.monotonic(), False
    while time.monotonic() - heard_at < lease:
        if select.select([0], [], [], _LOOK_SECONDS)[0]:
            if not os.read(0, 4096):
                return
            heard_at = time.monotonic()
        if not has_told and (dead := servers.dead()):
            time.sleep(_LOOK_SECONDS)  # if the whole machine is going down, that is the news
            _tell(died=dead, logs=_ends_of_logs(ray_folder))
            has_told = True
        guard.has_children()


def _ends_of_logs(ray_folder: Path) -> str:
    """Ray's folder goes with the job."""
    ends = []
    for name in (f"{server}.{stream}" for server in _SERVERS for stream in ("out", "err")):
        with contextlib.suppress(OSError), open(ray_folder / "session_latest" / "logs" / name, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_END_BYTES))
            if end := file.read(_LOG_END_BYTES).decode(errors="replace").strip():
                ends.append(f"the end of {name}:\n{end}")
    return "\n".join(ends)


def _name_and_state(pid: int) -> tuple[str, str]:
    try:
        stat = Path(f"/proc/{pid}/stat").read_text(errors="replace")
    except OSError:
        return "", "X"
    name, _, rest = stat.partition("(")[2].rpartition(") ")
    return name, rest[:1]


def _ray_start(order: dict[str, Any], folder: Path, ray_folder: Path) -> list[str]:
    offer: dict[str, Any] = {"num_cpus": 0, "num_gpus": 0, "resources": {"NPU": 0}}
    if order["takes_ranks"]:
        npus = _usable(cards.ascend_cards(os.environ), "ASCEND_RT_VISIBLE_DEVICES")
        gpus = _usable(cards.gpu_cards(os.environ), "CUDA_VISIBLE_DEVICES")
        offer = {"num_gpus": gpus, "resources": {"NPU": npus}}
    node = {"head": order["head"], "address": order["address"], "folder": str(ray_folder), "offer": offer}
    return [sys.executable, str(folder / "code" / "ray_node.py"), json.dumps(node), str(folder / "address")]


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
    env |= order["env"] | {"TMPDIR": str(folder), scratch.LASTING_VARIABLE: scratch.lasting_folder()}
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
