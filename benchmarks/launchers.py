"""Running train.py under msrun or ranklaunch, and reading when its ranks made their steps."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import psutil

from benchmarks.invocation import BIN, clean_environment, write_cpu_job

FOREVER = 10**9  # steps
_PATIENCE = 300


class Trial:
    """One command in a folder of its own, from the moment of its start."""

    def __init__(
        self, folder: Path, command: list[str], ranks: int, env: Mapping[str, str], script: str = "train.py"
    ) -> None:
        self.folder, self._ranks = folder, ranks
        self._marks = folder / "marks"
        self._marks.mkdir()
        shutil.copy(Path(__file__).with_name(script), folder)
        own = clean_environment()
        own |= {"PATH": f"{BIN}:{os.environ['PATH']}", "BENCH_TRIAL": str(folder), **env}
        with open(folder / "console", "wb") as console:
            self.began = time.time()
            self.process = subprocess.Popen(
                command, cwd=folder, env=own, stdin=subprocess.DEVNULL, stdout=console, stderr=console
            )

    def step_times(self, step: int, attempt: int = 1) -> list[list[float]]:
        """Waits until every rank of that attempt has made the step. Each rank's times, from step 1."""

        def written() -> list[list[float]]:
            return [list(map(float, file.read_text().split("\n")[:-1])) for file in self._files(attempt)]

        self.wait_for(lambda: len(times := written()) == self._ranks and min(map(len, times)) >= step)
        return written()

    def first_step(self, attempt: int = 1) -> float:
        """When the last rank had made it."""
        return max(times[0] for times in self.step_times(1, attempt))

    def ranks(self) -> list[psutil.Process]:
        """Those of the latest attempt that has made a step."""
        return [self._latest(rank) for rank in range(self._ranks)]

    def kill_rank(self, rank: int) -> float:
        with contextlib.suppress(psutil.NoSuchProcess):  # the job has not recovered from the last one
            self._latest(rank).kill()
        return time.time()

    def wait_for(self, condition: Callable[[], object]) -> None:
        """It looks seldom, to take no time from the job. The times come from the job itself."""
        while True:
            has_ended = self.process.poll() is not None
            if condition():
                return
            if has_ended or time.time() - self.began > _PATIENCE:
                raise SystemExit(f"the job went wrong:\n{(self.folder / 'console').read_text()[-3000:]}")
            time.sleep(0.25)

    def processes(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("BENCH_TRIAL") == str(self.folder):
                    found += [
                        process,
                        *process.children(recursive=True),
                    ]  # Ray's workers hide their variables
        return found

    def kill_all(self) -> None:
        while left := self.processes():
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self.process.wait()

    def _latest(self, rank: int) -> psutil.Process:
        file = max(self._marks.glob(f"{rank}-*"), key=lambda file: file.stat().st_mtime)
        return psutil.Process(int(file.name.partition("-")[2]))

    def _files(self, attempt: int) -> list[Path]:
        files = sorted(self._marks.iterdir(), key=lambda file: file.stat().st_mtime)
        by_rank = ([f for f in files if f.name.startswith(f"{rank}-")] for rank in range(self._ranks))
        return [own[attempt - 1] for own in by_rank if len(own) >= attempt]


def under_msrun(parent: Path, ranks: int, steps: int, attempts: int = 1) -> AbstractContextManager[Trial]:
    return under_msrun_with(parent, ranks, "train.py", f"marks {steps}", attempts)


def under_launch(
    parent: Path, ranks: int, steps: int, attempts: int = 1, env: Mapping[str, str] | None = None
) -> AbstractContextManager[Trial]:
    return under_launch_with(
        parent, ranks, "train.py", f"marks {steps}", {"retry": {"max": attempts - 1}}, env
    )


@contextlib.contextmanager
def under_msrun_with(parent: Path, ranks: int, script: str, arguments: str, attempts: int) -> Iterator[Trial]:
    """In a shell loop that notes in `exited` when each attempt's msrun has left."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    options = [f"--worker_num={ranks}", f"--local_worker_num={ranks}", "--join=True"]
    msrun = shlex.join(["msrun", *options]) + f" --master_port=$port {script} {arguments}"
    ports = " ".join(str(_free_port()) for _ in range(attempts))
    loop = f"for port in {ports}; do {msrun} && break; date +%s.%N >>exited; done"
    trial = Trial(folder, ["bash", "-c", loop], ranks, {}, script)
    try:
        yield trial
    finally:
        trial.kill_all()  # msrun would leave its workers running


@contextlib.contextmanager
def under_launch_with(
    parent: Path,
    ranks: int,
    script: str,
    arguments: str,
    fields: Mapping[str, object],
    env: Mapping[str, str] | None = None,
) -> Iterator[Trial]:
    folder = Path(tempfile.mkdtemp(dir=parent))
    fields = {"run": f"python {script} {arguments}", **fields}
    trial = Trial(folder, write_cpu_job(folder, ranks, fields), ranks, env or {}, script)
    try:
        yield trial
    finally:
        trial.process.terminate()
        trial.process.wait()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
