"""The driver's end of `ray_host`: one host of a private Ray, here or behind ssh or srun."""

import asyncio
import base64
import contextlib
import importlib.metadata
import json
import os
import platform
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ranklaunch.cluster.bundle import code_archive
from ranklaunch.cluster.interface import RayLost
from ranklaunch.errors import LaunchError

_ANSWER_SECONDS = 30
_START_SECONDS = 180
_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5", "ServerAliveCountMax=4")
BOOTSTRAP = (
    "import base64, io, sys, tempfile, zipfile;"
    "archive = zipfile.ZipFile(io.BytesIO(base64.b64decode(sys.stdin.buffer.readline())));"
    "folder = tempfile.mkdtemp(prefix='ranklaunch-'); archive.extractall(folder);"
    "sys.path[0] = folder + '/code';"
    "from ranklaunch.cluster import ray_host; ray_host.main(folder)"
)
_HAS_RAY = "import importlib.util, sys; sys.exit(importlib.util.find_spec('ray') is None)"
# Arguments: the two programs above, then the interpreters to try.
_FIRST_PYTHON_WITH_RAY = (
    'has_ray=$1 bootstrap=$2; shift 2; for python; do "$python" -c "$has_ray" 2>/dev/null </dev/null '
    '&& exec "$python" -c "$bootstrap"; done; echo "none of these has Ray: $*" >&2; exit 97'
)


def _on_the_host(pythons: Sequence[str]) -> list[str]:
    return ["sh", "-c", _FIRST_PYTHON_WITH_RAY, "sh", _HAS_RAY, BOOTSTRAP, *pythons]


def srun_command(host: str, pythons: Sequence[str]) -> list[str]:
    one_task = [
        "--nodes=1",
        "--ntasks=1",
        "--overlap",
        "--cpu-bind=none",
        "--mpi=none",
        "--export=ALL",
        "--chdir=/",
    ]
    return ["srun", f"--nodelist={host}", *one_task, *_on_the_host(pythons)]


def ssh_command(host: str, pythons: Sequence[str]) -> list[str]:
    remote = shlex.join(_on_the_host(pythons))
    options = [word for option in _SSH_OPTIONS for word in ("-o", option)]
    return [*shlex.split(os.environ.get("LAUNCH_SSH") or "ssh"), "-T", *options, "--", host, remote]


class Host:
    def __init__(
        self,
        name: str,
        command: Sequence[str] | None = None,
        address: str = "",
        patience: float = _ANSWER_SECONDS,
    ) -> None:
        """Without a command, it is this machine. `patience` is for its first answer."""
        self._patience = patience
        self.name = name
        self.on_logs: Callable[[str, str], None] = lambda host, text: None  # the end of Ray's, as it fails
        self.address = self._known_address = address  # else as ssh reached it
        self._is_this_machine = command is None
        self._command = command or [sys.executable, "-c", BOOTSTRAP]
        self._process: asyncio.subprocess.Process | None = None
        self._heartbeat: asyncio.Future[None] | None = None

    @property
    def is_up(self) -> bool:
        return self._process is not None and self._process.returncode is None

    async def connect(self) -> None:
        """Reach the host and check its versions. Nothing starts yet."""
        pipe = asyncio.subprocess.PIPE
        try:
            # In a session of its own, or Ctrl-C would take Ray down under a job that is still saving.
            self._process = await asyncio.create_subprocess_exec(
                *self._command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except OSError as error:
            raise LaunchError(f"cannot run {self._command[0]}: {error.strerror}. Install it.") from None
        self._send(base64.b64encode(code_archive()))
        facts = await self._answer(self._patience)
        self.address = self._known_address or [*facts["ssh"].split(), "", "", ""][2]
        ours = importlib.metadata.version("ray"), platform.python_version()
        if facts["ray"] != ours[0] or facts["python"].split(".")[:2] != ours[1].split(".")[:2]:
            raise LaunchError(
                f"{self.name} has Ray {facts['ray']} on Python {facts['python']}, but this machine has Ray "
                f"{ours[0]} on Python {ours[1]}. Install the same there, and name that interpreter with "
                "--hosts-python."
            )

    async def start(self, order: dict[str, Any]) -> str:
        """Start Ray, and return the head's address. The order holds the token, so it goes by pipe."""
        self._send(json.dumps(order).encode())
        answer = await self._answer(_START_SECONDS)
        if "died" in answer:
            raise RayLost(f"Ray's {answer['died']} on {self.name} died as it started")
        if "error" in answer:
            raise LaunchError(f"Ray did not start on {self.name}. Its output:\n{answer['error']}")
        self._heartbeat = asyncio.ensure_future(self._beat())
        return str(answer["address"])

    async def until_ray_dies(self) -> str | None:
        """What died. None if it is another machine, and gone."""
        try:
            return f"Ray's {(await self._answer(None))['died']} on {self.name} died"
        except LaunchError as error:
            return str(error) if isinstance(error, RayLost) else None

    async def close(self, seconds: float = 5) -> None:
        if self._heartbeat:
            self._heartbeat.cancel()
        if (process := self._process) and process.stdin:
            process.stdin.close()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(process.wait(), seconds)
            if process.returncode is None and not self._is_this_machine:
                process.kill()  # ssh over a dead link; the other end leaves when its lease runs out
                await process.wait()

    def renew_lease(self) -> None:
        """From any thread, so it goes past the loop's own writer."""
        if self._heartbeat and not self._heartbeat.done() and self._process and self._process.stdin:
            with contextlib.suppress(OSError, ValueError):  # closed meanwhile
                os.write(self._process.stdin.get_extra_info("pipe").fileno(), b"\n")

    async def _beat(self) -> None:
        while self.is_up:
            self._send(b"")
            await asyncio.sleep(1)

    def _send(self, line: bytes) -> None:
        assert self._process is not None and self._process.stdin is not None
        if not self._process.stdin.is_closing():
            self._process.stdin.write(line + b"\n")

    async def _answer(self, seconds: float | None) -> dict[str, Any]:
        process = self._process
        assert process is not None and process.stdout is not None and process.stderr is not None
        try:
            while line := await asyncio.wait_for(process.stdout.readline(), seconds):
                if line.startswith(b'{"ranklaunch"'):  # login scripts may print too
                    answer: dict[str, Any] = json.loads(line)
                    if answer.get("logs"):
                        self.on_logs(self.name, answer["logs"])
                    return answer
        except asyncio.TimeoutError:
            raise LaunchError(
                f"{self.name} did not answer within {seconds} s. Check its load and link."
            ) from None
        if self._is_this_machine and await process.wait() < 0:
            raise RayLost("the process that hosts Ray on this machine was killed")
        said = (await process.stderr.read()).decode(errors="replace").strip().rpartition("\n")[2]
        remedies = {
            255: f"Check that `ssh {self.name} true` works without a question.",
            97: "Install Ray there, and name that interpreter with --hosts-python.",
        }
        otherwise = "Check that it has Python 3.10 or later, and room in its temporary folder."
        remedy = remedies.get(await process.wait(), otherwise)
        raise LaunchError(f"cannot use {self.name}: {said.rstrip('.')}. {remedy}")
