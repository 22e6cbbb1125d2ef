"""Running the real `launch` command, and real Ray nodes, the way a user would."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import yaml

ROOT = Path(__file__).parent.parent
PROGRAMS = Path(__file__).parent / "programs"
BIN = Path(sys.executable).parent
WITHOUT_RAY = [sys.executable, "-c", f"import sys; sys.path[0] = {str(ROOT)!r}; import simulation.launch"]
PATIENCE = 240  # only so that a broken test ends; nothing is timed


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def each(attribute, processes):
    """Their `name` or `cmdline`, leaving out those that end meanwhile."""
    found = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found[process] = getattr(process, attribute)()
    return found


def named(name, processes):
    return [process for process, found in each("name", processes).items() if found == name]


def kill_all(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def clean_environment():
    return {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "LAUNCH_"))}


class Project:
    """A user's folder, with its own runs and its own temporary folder."""

    def __init__(self, folder, in_process=False):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self.temp = Path(tempfile.mkdtemp(prefix="t"))
        self.mark = secrets.token_hex(8)
        self.env = clean_environment() | {"TEST_MARK": self.mark, "TMPDIR": str(self.temp)}
        self.env["XDG_STATE_HOME"] = f"{folder}-state"  # the queue, and runs by id
        self.prefix = []  # what puts the command on a test host
        self.command = WITHOUT_RAY if in_process else [str(BIN / "launch")]
        self._started = []

    def spec(self, *programs, ranks=2, file="job.yaml", **fields):
        for program in programs:
            shutil.copy(PROGRAMS / program, self.folder)
        fields["resources"] = {"ranks_per_node": ranks, **fields.get("resources", {})}
        (self.folder / file).write_text(yaml.safe_dump(fields))
        return file

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def start(self, *args, env=None, **options):
        """In the background, with its console in a file."""
        console = self.folder / f"console-{len(self._started)}.txt"
        with open(console, "wb") as file:
            options = {"stdout": file, "stderr": file, "stdin": subprocess.DEVNULL, **options}
            process = subprocess.Popen(
                self._argv(args), cwd=self.folder, env=self.env | (env or {}), **options
            )
        process.console = console
        self._started.append(process)
        return process

    def launch(self, *args, code=0, env=None, text=True):
        done = subprocess.run(
            self._argv(args),
            cwd=self.folder,
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=text,
            timeout=PATIENCE,
        )
        assert done.returncode == code, (
            f"exit code {done.returncode}\n{done.stdout[-3000:]}\n{done.stderr[-6000:]}"
        )
        return done

    def finish(self, process, code=0):
        assert process.wait(PATIENCE) == code, process.console.read_text()[-6000:]
        return process.console.read_text()

    def status(self, *run):
        return json.loads(self.launch("status", *run, "--json").stdout)

    def metrics(self, name, *run):
        points = map(json.loads, self.launch("metrics", *run, "--json").stdout.splitlines())
        return [point for point in points if point["name"] == name]

    def output(self, rank, *run):
        return self.launch("logs", *run, "--raw", "--rank", rank, "--stream", "stdout").stdout

    def await_status(self, condition, run="run"):
        """Reads the file itself, since polling with the command would starve the job."""

        def matching():
            with contextlib.suppress(FileNotFoundError):
                status = json.loads((self.folder / run / "status.json").read_text())
                assert condition(status) or status["state"] in ("pending", "running"), status
                return status if condition(status) else None

        return wait_until(matching, "the run got that far")

    def await_steps(self, step=1, attempt=1, run="run"):
        def reached(status):
            rows = status["ranks"]
            return status["attempts"] == attempt and rows and all((row["step"] or 0) >= step for row in rows)

        return self.await_status(reached, run)

    def processes(self):
        """All that the project's commands have started, however they detached themselves."""
        found = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark:
                    found |= {process, *process.children(recursive=True)}
        return [process for process in found if is_alive(process)]

    def close(self):
        kill_all(self.processes())
        for process in self._started:
            process.wait()
        shutil.rmtree(self.temp, ignore_errors=True)

    def _argv(self, args):
        return [*self.prefix, *self.command, *map(str, args)]


class RayNode:
    """A node of somebody's standing cluster. It asks no metadata service who it is."""

    def __init__(
        self, *options, address="127.0.0.1", head=None, env=None, prefix=(), python=sys.executable, token=None
    ):
        self._folder = Path(tempfile.mkdtemp(prefix="r", dir="/tmp"))
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.client_env = head.client_env if head else {"RAY_AUTH_TOKEN": token or secrets.token_hex(16)}
        self.client_env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = str(int(address != "127.0.0.1"))
        self.address = head.address if head else f"{address}:{free_port()}"
        role = [f"--address={self.address}"]
        if not head:
            role = ["--head", f"--port={self.address.split(':')[1]}", "--include-dashboard=false"]
        command = [str(python), "-m", "ray.scripts.scripts", "start", "--block", *role, *options]
        command += [f"--node-ip-address={address}", f"--temp-dir={self._folder}", "--disable-usage-stats"]
        command.append("--object-store-memory=200000000")
        env = {"RAY_USAGE_STATS_REPORT_URL": "", **(env or {})}  # or it reports that it sends no statistics
        if address == "127.0.0.1":  # other tests' nodes share these ports
            command.append("--dashboard-agent-listen-port=0")
        full_env = (
            clean_environment() | self.client_env | {"HOME": str(self._folder), "PYTHONUNBUFFERED": "1"}
        )
        log = self._folder / "start.log"
        with open(log, "wb") as file:
            self._process = subprocess.Popen(
                [*prefix, *command],
                env=full_env | env,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        wait_until(lambda: "--block" in log.read_text() or self._process.poll() is not None, "Ray started")
        assert self._process.poll() is None, log.read_text()

    def processes(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(self._process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_all(self.processes())
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def weights_of(status):
    return (Path(status["checkpoints"][-1]["path"]) / "model.ckpt").read_bytes()
