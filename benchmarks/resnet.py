"""A step of ResNet-50 on eight CPU ranks: the recipe against stock data-parallel `Model.train`.

Both compile the same net, with 12 images of 32x32 on each rank, oneDNN held to AVX2 and OMP_NUM_THREADS=1.
`launch` starts each side once, and checks at its end that the replicas agree. The sides then take single
steps in turn while the other's ranks are suspended. A sample lasts from letting the ranks go until the last
of them is ready for the next step. The first step, which compiles, is not counted.
"""

from __future__ import annotations

import json
import shutil
import socket
import subprocess
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.invocation import EQUAL_KERNELS, clean_environment, write_cpu_job
from benchmarks.rows import Row, alternate

RANKS = 8
_PARAMS = {"dataset": "synthetic", "image_size": 32, "batch_size": 12, "reader_threads": 0, "lr": 0.001}
_PROGRAM = Path(__file__).with_name("resnet_ranks.py")
_PATIENCE = 600


def measure(folder: Path, rounds: int) -> list[Row]:
    params = _PARAMS | {"steps": rounds + 2}  # a step's end is seen at the start of the next
    with ExitStack() as stack:
        ours = _Side(folder / "ours", {"recipe": f"{_PROGRAM.stem}:GatedResNet50", "params": params}, stack)
        ours.step()
        stock = _Side(folder / "stock", {"run": ["python", _PROGRAM.name, json.dumps(params)]}, stack)
        stock.step()
        samples = alternate(rounds, ours.step, stock.step)
        ours.finish()
        stock.finish()
    measured = f"ResNet-50 step on CPU, {RANKS} ranks (recipe)"
    return [Row(measured, "s", samples[0], "stock `Model.train`", samples[1], at_most=0.8)]


class _Side:
    """A job whose ranks ask at a socket before each step."""

    def __init__(self, folder: Path, fields: Mapping[str, object], stack: ExitStack) -> None:
        folder.mkdir()
        shutil.copy(_PROGRAM, folder)
        self._folder = folder
        self._ranks: dict[socket.socket, psutil.Process] = {}
        gate = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        gate.settimeout(1)
        spec = {
            **fields,
            "env": EQUAL_KERNELS | {"GATE_PORT": str(gate.getsockname()[1])},
            "timeouts": {"start": "1h", "step": "1h", "stop": "1s"},
        }
        command = [*write_cpu_job(folder, RANKS, spec), "--run-dir", "run"]
        environment = clean_environment()
        with open(folder / "console", "wb") as console:
            self._job = subprocess.Popen(command, cwd=folder, env=environment, stdout=console, stderr=console)
        stack.callback(self._end)
        while len(self._ranks) < RANKS:
            self._expect(self._job.poll() is None, "ended before its first step")
            with suppress(TimeoutError):
                link = stack.enter_context(gate.accept()[0])
                link.settimeout(_PATIENCE)
                self._ranks[link] = psutil.Process(int.from_bytes(link.recv(4, socket.MSG_WAITALL), "big"))
        self._hold()

    def step(self) -> float:
        began = time.perf_counter()
        self._let_go()
        self._hold()
        return time.perf_counter() - began

    def finish(self) -> None:
        self._let_go()
        self._expect(self._job.wait(_PATIENCE) == 0, "failed")
        status = json.loads((self._folder / "run" / "status.json").read_text())
        self._expect(status["replicas"] == "identical", "did not keep its replicas equal")

    def _let_go(self) -> None:
        for link, process in self._ranks.items():
            link.sendall(b".")
            process.resume()

    def _hold(self) -> None:
        for link in self._ranks:
            self._expect(bool(link.recv(1)), "lost a rank")
        for process in self._ranks.values():  # MindSpore's threads keep polling in a rank that only waits
            process.suspend()

    def _expect(self, holds: bool, otherwise: str) -> None:
        if not holds:
            console = (self._folder / "console").read_text(errors="replace")[-4000:]
            raise RuntimeError(f"the job '{self._folder.name}' {otherwise}:\n{console}")

    def _end(self) -> None:
        self._job.terminate()
        self._job.wait()
