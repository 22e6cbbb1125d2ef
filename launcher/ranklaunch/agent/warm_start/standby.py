"""The owner's and the supervisors' ends of a node's standby (`ranklaunch_worker.standby`)."""

import asyncio
import contextlib
import json
import os
import re
import resource
import socket
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ranklaunch.agent.ranks import guard
from ranklaunch.agent.ranks.link import short_path
from ranklaunch.agent.warm_start import programs
from ranklaunch.wire.orders import ProcessOrder, StandbyOrder
from ranklaunch_worker import protocol

# It leaves no name behind in `__main__`, where the rank's code then runs.
_PROGRAM = "del __import__('sys').path[0]; exec(__import__('ranklaunch_worker.standby').standby.serve())"
_ROOM = " " * 4000  # for a rank's command line and variables, which replace the standby's in `ps`


class Standby:
    def __init__(self, folder: Path) -> None:
        """The folder is private, and holds the worker package in `lib`."""
        self._folder = folder
        self._address = folder / "standby.socket"
        self._started_for: tuple[StandbyOrder, programs.Program] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._lifeline: int | None = None

    def ensure(self, order: StandbyOrder | None) -> tuple[str | None, str]:
        """The address of a standby for that order, or else why there is none."""
        try:
            if order is None:
                raise programs.Unfit
            with open(order["interpreter"], "rb") as file:
                if file.read(2) == b"#!":
                    raise programs.Unfit(f"{order['interpreter']} is a script, which must run for each rank")
            program = programs.examine(order, self._folder / "lib")
            if self._started_for != (order, program) or not self._process or self._process.poll() is not None:
                self.close()
                self._start(order, program)
        except (programs.Unfit, OSError) as error:
            self.close()
            return None, str(error)
        return str(self._address), ""

    def close(self) -> None:
        """The ranks that it has started run on."""
        if self._lifeline is not None:
            os.close(self._lifeline)
        if self._process:
            with self._process:
                self._process.kill()
        self._process = self._lifeline = None

    def _start(self, order: StandbyOrder, program: programs.Program) -> None:
        self._address.unlink(missing_ok=True)
        lifeline, self._lifeline = os.pipe()
        paths = filter(None, [str(self._folder / "lib"), order["env"].get("PYTHONPATH")])
        with open(lifeline, "rb"), socket.socket(socket.AF_UNIX) as listener:
            with short_path(self._address) as address:
                listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            setting = asdict(program) | {"spares": order["spares"], "refills": order["refills"]}
            setting |= {"lifeline": lifeline, "listener": listener.fileno(), "guard": guard.COMMAND}
            linking = {name: value for name, value in os.environ.items() if name.startswith("LD_")}
            setting["guards_linking"] = linking
            self._process = subprocess.Popen(
                [order["python"], "-c", _PROGRAM, json.dumps(setting), _ROOM],
                env=order["env"] | {"PYTHONPATH": ":".join(paths), protocol.ROOM_VARIABLE: _ROOM},
                cwd=order["cwd"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,  # unread; Python must take its streams for pipes, as ranks have
                stderr=subprocess.STDOUT,
                pass_fds=(lifeline, listener.fileno()),
                start_new_session=True,
            )
        self._started_for = order, program


@dataclass(frozen=True)
class WarmStart:
    address: str
    slot: int  # which spare: the local rank, or the scheduler's
    request: dict[str, Any]  # what a spare needs beyond a guard's request


async def warm_start(order: ProcessOrder) -> WarmStart | None:
    """For a process whose order names a standby."""
    if not (address := order.standby):
        return None
    argv, env = order.argv, order.env
    if argv[0] == "bash":  # one simple command, whose words only the shell can expand
        script = f"printf '%s\\0' {argv[2].strip()}"
        done = await asyncio.to_thread(
            subprocess.run, ["bash", "-c", script], env=env, cwd=order.cwd, capture_output=True
        )
        if done.returncode or done.stderr:
            return None
        argv = [os.fsdecode(word) for word in done.stdout.split(b"\0")[:-1]]
        env = env | {"PWD": order.cwd}
    slot = protocol.SCHEDULER if order.rank == protocol.SCHEDULER else order.local_rank
    return WarmStart(address, slot, {"argv": argv, "env": env, **_inheritance(order.cpus)})


def _inheritance(cpus: Sequence[int]) -> dict[str, Any]:
    """What a plain rank has from its actor. Ray's score makes the kernel kill the rank first."""
    umask = re.findall(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text())
    return {
        "cpus": list(cpus or os.sched_getaffinity(0)),
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "oom_score": Path("/proc/self/oom_score_adj").read_text(),
        "umask": int(umask[0], 8) if umask else None,
    }


def confinement() -> list[Any]:
    """What a process cannot pass to another. A standby may serve only supervisors with the same."""
    with contextlib.suppress(OSError):
        spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "pid")]
        return [os.getuid(), sorted(os.getgroups()), Path("/proc/self/cgroup").read_text(), *spaces]
    return [os.getuid()]


def hand_over(warm: WarmStart, descriptors: Sequence[int]) -> None:
    """A guard's socket, standard output and standard error. This does not wait for the import."""
    with socket.socket(socket.AF_UNIX) as connection, short_path(Path(warm.address)) as short:
        connection.setblocking(False)
        connection.connect(short)
        socket.send_fds(connection, [b"%d" % warm.slot], descriptors)
