"""Striking a live job at a chosen moment, from outside, with proof of the moment.

The process that is in the phase is suspended, the phase is confirmed from the files it has written,
and only then does the fault land.
"""

import contextlib
import json
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from struck_jobs import INTERVAL

from harness import PATIENCE, each, is_alive, named, wait_until

ACTIONS = (
    "kill rank",
    "kill actor",
    "kill agent",
    "kill scheduler",
    "kill driver",
    "freeze rank",
    "terminate driver",
)
MOMENTS = ("start-up", "mid-step", "mid-save", "mid-transfer")
DAMAGES = ("truncate checkpoint", "flip a bit")
ON_RAY = ("kill gcs_server", "kill raylet", "kill ray_host")
BALLAST = "ballast"  # the file that fills the disk
ON_STORAGE = ("fill the disk", "slow the store")


@dataclass(frozen=True)
class Fault:
    action: str
    moment: str
    rank: int
    delay: float  # from 0 to 1: how far into the phase

    @property
    def ends_the_driver(self):
        return self.action.endswith("driver") or self.action in ON_STORAGE


@dataclass
class Strike:
    fault: Fault
    attempt: int
    time: float
    proof: str
    committed: list  # the steps in the run folder at that instant
    processes: list  # the attempt's
    outputs: bytes  # what each rank's output files held


class LiveAttempt:
    def __init__(self, project, run, driver, number):
        def has_processes(status):
            rows = [*status["ranks"], status["scheduler"]] if status["ranks"] else []
            is_new = status["state"] == "running" and _started(project.folder / run) == number
            return (
                is_new
                and status["attempts"] == number
                and rows
                and all(row["pid"] and psutil.pid_exists(row["pid"]) for row in rows)
            )

        self._status = project.await_status(has_processes, run)
        self._number, self._driver = number, psutil.Process(driver.pid)
        self._project, self._run = project, project.folder / run
        self._checkpoints = project.folder / run / "checkpoints"
        self._ranks = [psutil.Process(row["pid"]) for row in self._status["ranks"]]
        self._scheduler = psutil.Process(self._status["scheduler"]["pid"])
        [self._channel] = project.temp.glob(f"*/*/attempt-{number}-rank-0")

    def strike(self, fault):
        actor_in_phase = self._driver if fault.moment == "mid-transfer" else self._ranks[0]
        evidence = {
            "start-up": self._starting_up,
            "mid-step": self._in_a_step,
            "mid-save": self._saving,
            "mid-transfer": self._transferring,
        }[fault.moment]
        if fault.action in DAMAGES:
            evidence = self._between_saves
            wait_until(lambda: len(self._committed()) >= 2, "there are two checkpoints")
        if fault.moment == "mid-step":
            wait_until(self._in_a_step, "it trains")
            time.sleep(fault.delay)
        if fault.moment == "start-up":
            due = time.monotonic() + 2 * fault.delay
            wait_until(lambda: time.monotonic() > due or "preparing" in self._starting_up(), "it is time")
        outputs = self._write_outputs()
        if fault.action == "slow the store":
            self._stall_the_store()
        proof = _catch(actor_in_phase, evidence)
        if fault.action in DAMAGES:
            wait_until(
                lambda: not os.listdir(self._channel / "staging") and not list(self._checkpoints.glob(".*")),
                "all is stored",
            )
        strike = Strike(
            fault,
            self._number,
            time.time(),
            proof,
            self._committed(),
            [*self._ranks, self._scheduler],
            outputs,
        )
        frozen = self._land(fault)
        if actor_in_phase != frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                actor_in_phase.resume()
        return strike

    def _land(self, fault):
        rank = self._ranks[fault.rank]
        if fault.action == "freeze rank":
            rank.suspend()
            return rank
        if fault.action in DAMAGES:
            _damage(max((self._checkpoints / str(self._committed()[-1])).rglob("model.ckpt")), fault)
        if fault.action == "fill the disk":
            self._ranks[0].resume()
            _fill(self._run.parent / BALLAST, until=lambda: not any(map(is_alive, self._ranks)))
            return None
        if fault.action in ON_RAY:
            name, everything = fault.action.split()[1], self._project.processes()
            hosts = [
                process for process, argv in each("cmdline", everything).items() if "ray_host" in str(argv)
            ]
            (hosts if name == "ray_host" else named(name, everything))[0].kill()
            return None
        if fault.action == "slow the store":  # a stop then has to wait for it
            self._driver.terminate()
            return None
        row = self._status["ranks"][fault.rank]
        actor, agent = psutil.Process(row["supervisor_pid"]), psutil.Process(row["agent_pid"])
        targets = {"actor": actor, "agent": agent, "scheduler": self._scheduler, "driver": self._driver}
        number = signal.SIGTERM if fault.action.startswith("terminate") else signal.SIGKILL
        targets.get(fault.action.split()[-1], rank).send_signal(number)
        return None

    def _write_outputs(self):
        """For the ranks, which write none: one file of this attempt's, and one that all rewrite."""
        data = os.urandom(100_000)
        for rank in range(len(self._ranks)):
            for name in (f"of-attempt-{self._number}", "rewritten"):
                (self._channel.parent / f"outputs/rank-{rank}" / name).write_bytes(data)
        return data

    def _stall_the_store(self):
        """The next upload goes into a pipe, and waits there until `release_the_store`."""

        def is_made():
            with contextlib.suppress(FileExistsError, FileNotFoundError):
                return os.mkfifo(_upload_pipe(self._status)) is None

        wait_until(is_made, "the store's next upload will wait")
        saved = max(self._committed(), default=0)
        wait_until(lambda: max(self._committed(), default=0) > saved, "the job has trained on")

    def _committed(self):
        return sorted(int(path.parent.name) for path in self._checkpoints.glob("[0-9]*/manifest.json"))

    def _messages(self):
        return [json.loads(line) for line in (self._channel / "messages.jsonl").read_text().split("\n")[:-1]]

    def _starting_up(self):
        messages = self._messages()
        assert not any(map(_tells_a_step, messages)), "the start-up was missed"
        phases = [message["phase"] for message in messages if message["kind"] == "phase"]
        return f"no step yet, {phases[-1] if phases else 'importing'}"

    def _in_a_step(self):
        messages = self._messages()
        return messages and _tells_a_step(messages[-1]) and f"after step {messages[-1]['step']}"

    def _between_saves(self):
        """Nor may the peer come to one, whose other part would then never arrive."""
        proof = not self._saving() and self._in_a_step()
        return proof and 0 < int(proof.split()[-1]) % INTERVAL < INTERVAL - 1 and proof

    def _saving(self):
        names = [name for name in os.listdir(self._channel / "staging") if name.endswith(".partial")]
        return names and f"step {names[0].split('-')[0]} half written"

    def _transferring(self):
        for folder in self._checkpoints.glob(f".incoming-*-{self._number}-*"):
            if folder.exists() and not (folder / "manifest.json").exists():
                return f"step {folder.name.split('-')[1]} in transit"
        return None


def _tells_a_step(message):
    return message["kind"] in ("metrics", "model_step") and "total" not in message


def _catch(process, evidence):
    """Leaves the process suspended in the phase."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError):
            if evidence():
                process.suspend()
                while process.status() != psutil.STATUS_STOPPED:
                    time.sleep(0.001)
                if proof := evidence():
                    return proof
                process.resume()
        assert process.is_running(), "the job ended before the fault could strike"
        time.sleep(0.001)
    raise AssertionError("the phase never came")


def _fill(ballast: Path, until):
    """Again and again, since pruning makes room."""
    assert os.path.ismount(ballast.parent), "only a small disk of the campaign's own may be filled"
    with open(ballast, "wb", buffering=0) as file:

        def is_felt():
            with contextlib.suppress(OSError):
                while True:
                    file.write(bytes(1 << 20))
            return until()

        wait_until(is_felt, "the full disk has ended the attempt")


def _upload_pipe(status):
    return Path(status["mirror"], "metrics", ".incoming-upload")


def release_the_store(status):
    _upload_pipe(status).read_bytes()


def _damage(file: Path, fault):
    data = bytearray(file.read_bytes())
    place = int(fault.delay * (len(data) - 1))
    if fault.action == "flip a bit":
        data[place] ^= 1
    else:
        del data[place:]
    file.write_bytes(data)


def events_of(run: Path):
    return [
        json.loads(line) for line in (run / "events.jsonl").read_text().split("\n")[:-1] if line.endswith("}")
    ]


def _started(run):
    return max((event["attempt"] for event in events_of(run) if event["kind"] == "attempt"), default=0)
