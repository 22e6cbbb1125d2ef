"""One attempt of one rank, or of the scheduler: from its start until all that it left is handed over."""

import asyncio
import contextlib
import json
import math
import re
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

import psutil

from ranklaunch import files
from ranklaunch.agent.checkpoints.staging import Staging
from ranklaunch.agent.checkpoints.watch import CheckpointWatch
from ranklaunch.agent.output.metric_lines import MetricLines, Point
from ranklaunch.agent.output.step_counter import StepCounter
from ranklaunch.agent.output.stream import OutputStream
from ranklaunch.agent.ranks import cann_log, drill, memory, shell, waking
from ranklaunch.agent.ranks.casualties import Casualties, Program
from ranklaunch.agent.ranks.process import GuardedProcess
from ranklaunch.agent.warm_start.standby import WarmStart
from ranklaunch.wire import events as ev
from ranklaunch.wire.orders import ProcessOrder
from ranklaunch_worker import protocol

_MESSAGE_SECONDS = 0.2  # between looks at a silent rank's messages; each look takes CPU from training
_KEPT_MESSAGE_BYTES = 1 << 20
_LAST_LINES = 60
_KILL_SECONDS = 120  # a card's driver can take a minute to let go
_SHUTDOWN_SECONDS = 600
# MindSpore prints dozens of these as it shuts down, which would bury the script's last words.
_CHATTER = re.compile(r"\[(DEBUG|INFO|WARNING)\] [A-Z_]+\(\d+")
# A script may print a value and report it too. The printed one waits this long to be outvoted.
_PRINTED_DELAY = 0.2
_FAILED_LINE_DELAY = 1.0  # one that ends the command is no warning, but the rank's failure
_PASSED_ON: dict[str, Callable[[tuple[int, int], dict[str, Any]], ev.Event]] = {  # by a message's kind
    "phase": lambda who, said: ev.EnteredPhase(*who, ev.Phase(said["phase"])),
    "joined": lambda who, said: ev.Joined(*who),
    "optimizer": lambda who, said: ev.MadeOptimizer(*who),
    "framework": lambda who, said: ev.Imported(*who, said["versions"]),
    "total_steps": lambda who, said: ev.Planned(*who, said["steps"]),
    "digest": lambda who, said: ev.Digested(*who, said["digest"], said["basis"]),
    "lost_image": lambda who, said: ev.ImageLost(*who, said["step"], said["text"]),
    "note": lambda who, said: ev.Remark(*who, said["text"], said.get("is_warning", False)),
    "saved_by_us": lambda who, said: ev.SavedByUs(*who),
    "save_proposed": lambda who, said: ev.SaveProposed(*who, said["step"]),
    "debug": lambda who, said: ev.Debugging(*who, said["text"], said["waits"]),
    "diagnostic": lambda who, said: ev.Diagnostic(said["text"]),
}


class Supervision:
    def __init__(
        self,
        order: ProcessOrder,
        tell: Callable[[ev.Event], None],
        watch: CheckpointWatch | None = None,
        warm: WarmStart | None = None,
        *gates: asyncio.Event | None,
    ) -> None:
        """The rank's output is read only while all `gates` are set."""
        self._who, self._tell, self._gates = (order.attempt, order.rank), tell, list(filter(None, gates))
        self._freed_messages = 0
        self.channel = protocol.Channel(order.env[protocol.CHANNEL_VARIABLE])
        self.channel.create()
        self._messages = open(self.channel.messages, "rb")  # noqa: SIM115  (closed in _run)
        self._streams = {stream: OutputStream(order.secrets) for stream in ("stdout", "stderr")}
        self._lines = MetricLines(
            order.patterns, order.common_lines, StepCounter(*order.epochs), order.attempt > 1
        )
        self._total_steps = 0  # as last told
        self._printed: deque[tuple[float, int, dict[str, float]]] = deque()
        self._reported_names: set[str] = set()
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._error: ev.ProgramError | None = None
        self._error_to_announce: ev.ProgramError | None = None
        self._has_announced = self._was_signalled = self._cut_a_shutdown_short = False
        self._looked_at = time.time()
        self._waiting_pids: list[int] = []
        self._leaving_pids: set[int] = set()  # past the barrier, while the command may go on
        self._trainer_pid: int | None = None
        self._waking: dict[int, asyncio.Future[None]] = {}  # by pid
        self._staging = Staging(self._who, self.channel.staging, watch, tell)
        self._drill = drill.Drill(order) if protocol.DRILL_VARIABLE in order.env and order.rank >= 0 else None
        self._order, self._began = order, time.time()
        self._oom_kills = memory.oom_kills()
        argv = list(order.argv)
        self._is_traced = len(argv) == 3 and argv[:2] == ["bash", "-c"] and shell.may_hide_a_failure(argv[2])
        self._casualties = Casualties(argv[2] if self._is_traced else "")
        if self._is_traced:
            argv[2] = shell.traps(self.channel.folder, str(self.channel.messages)) + argv[2]
        self.process = GuardedProcess(argv, order.env, order.cwd, order.cpus, warm)
        self.finished = asyncio.ensure_future(self._run())

    @property
    def pid(self) -> int | None:
        """The training process, which may sit behind a shell."""
        trainer = self._trainer_pid
        return trainer if trainer and psutil.pid_exists(trainer) else self.process.pid

    def release(self) -> None:
        while self._waiting_pids:
            pid = self._waiting_pids.pop()
            self.channel.release(pid).touch()
            if pid != self.process.pid:  # the driver cannot tell its shutdown from the command's next part
                self._leaving_pids.add(pid)
                with contextlib.suppress(psutil.Error):
                    loop = asyncio.get_running_loop()
                    loop.call_later(_SHUTDOWN_SECONDS, self._cut_shutdown_short, psutil.Process(pid))

    def _cut_shutdown_short(self, process: psutil.Process) -> None:
        with contextlib.suppress(psutil.Error):
            process.kill()
            self._cut_a_shutdown_short = True

    async def terminate(self) -> None:
        while self.process.pid is None and not (self.process.gone or self.process.awaits_standby):
            await asyncio.sleep(0.01)
        if self.process.ending is None:
            await self._staging.look_before_signal()
        self._was_signalled = True
        self.process.terminate(self.pid)

    async def kill(self) -> None:
        if self.process.ending is None:
            await self._staging.look_before_signal()
        self._was_signalled = self._was_signalled or self.process.ending is None
        self.process.kill()
        await asyncio.wait([self.finished], timeout=_KILL_SECONDS)
        if self.process.gone or self.finished.done():
            await asyncio.wait([self.finished])
        else:
            text = (
                f"pid {self.pid} or a child of it survives SIGKILL. Check the node's cards and network disks"
            )
            self._tell(ev.SupervisionFailed(*self._who, text, may_pass=False))

    async def _run(self) -> None:
        announcing = asyncio.ensure_future(self._staging.announce())
        watching = asyncio.ensure_future(self._staging.watch_files(self.process, self._lines.counter))
        try:
            with self._messages:
                await self._follow_process()
            await watching
            self._staging.close()
            await announcing
        except Exception as error:  # unsupervised, the rank would block on its pipes and nobody would know
            self.process.kill()
            watching.cancel()
            announcing.cancel()
            self._tell(ev.Diagnostic(f"rank {self._who[1]}: {traceback.format_exc()}"))
            self._tell(ev.SupervisionFailed(*self._who, repr(error), may_pass=True))

    async def _follow_process(self) -> None:
        announced_pid = None
        while not self.process.gone:
            await self.process.wait_for_news(drill.LOOK_SECONDS if self._drill else _MESSAGE_SECONDS)
            if self.process.pid is not None:  # messages are told apart by it
                self._hear_from_programs()
            # After the messages, so that a failure's report has every line printed before it.
            output, error = self.process.read(), self._error_to_announce
            if output and self._lines.hook.epoch_length:
                self._read_messages()  # the steps of the lines that have come meanwhile
            for stream, data in output:
                self._take_output(stream, data, last=False)
            if self.process.gone:
                self._hear_from_programs()
                error = self._error_to_announce
            self._take_points(self._lines.settle(), time.time())
            self._announce(error or self._casualties.missed_by_its_peers(time.time()))
            self._emit_printed(time.time() - _PRINTED_DELAY)
            self._tell_of_lines(self._casualties.lines_to_tell(time.time() - _FAILED_LINE_DELAY))
            if announced_pid != self.pid:
                announced_pid = self.pid
                self._tell(ev.Running(*self._who, announced_pid, self.process.why_plain))
            if left := {pid for pid in self._leaving_pids if not psutil.pid_exists(pid)}:
                self._leaving_pids -= left
                self._tell(ev.EnteredPhase(*self._who, ev.Phase.CONTINUING))
            await asyncio.sleep(0.005)  # lets a flood of small writes gather into one read
            for gate in self._gates:
                await gate.wait()
        for stream in self._streams:
            self._take_output(stream, b"", last=True)
        self._take_points(self._lines.settle(last=True), time.time())
        self._emit_printed(math.inf)
        self._emit_ending()

    def _emit_ending(self) -> None:
        ending = self.process.ending
        assert ending is not None
        code, left = ending["code"], self.process.left_behind
        if self._cut_a_shutdown_short and code == 128 + signal.SIGKILL:
            code = 0  # its work was done
        died = self._casualties.verdict(swept=self.process.left_pids)
        if died and died.get("vanished") and (code > 128 or code < 0) and not ending["killed"]:
            died = None  # the shell has passed the signal on
        if ending["killed"]:
            self._announce(died)
        elif code and not died:  # its last failed line is the rank's failure
            lines = self._casualties.lines_to_tell(math.inf)
            self._tell_of_lines(lines[:-1] if lines and lines[-1].code == code else lines)
        elif not died:
            self._tell_of_lines(self._casualties.lines_to_tell(math.inf))
            self._tell_of_lines(self._casualties.failures_without_a_line())
            if left:
                self._tell(ev.LeftBehind(*self._who, left))
        if died and not ending["killed"]:
            self._report(died["code"], died["time"], died)
        else:
            error = self._error if self._error and self._error["code"] == code else {}
            self._report(code, ending["time"], error, killed=ending["killed"])

    def _announce(self, error: ev.ProgramError | None) -> None:
        """A failure, ahead of the command's end."""
        if error and not self._has_announced:
            self._has_announced = True
            self._report(error["code"], error["time"], error, lingers=True)

    def _tell_of_lines(self, lines: list[shell.FailedLine]) -> None:
        for line in () if self._has_announced else lines:
            self._tell(ev.LineFailed(*self._who, line.subject, line.code))

    def _report(
        self, code: int, when: float, error: ev.ProgramError, killed: bool = False, lingers: bool = False
    ) -> None:
        lines, oom = list(self._last_lines), memory.oom_kills() > self._oom_kills
        when, awaited = error.get("time", when), self.process.awaits_standby
        env, cwd, first = self._order.env, self._order.cwd, ""
        if code and (self._has_announced or not killed) and env.get("LAUNCH_DEVICE") == "ascend":
            first = cann_log.collect(
                env, cwd, {*filter(None, (self._trainer_pid, self.process.pid))}, self._began - 1
            )
        self._tell(ev.Ended(*self._who, code, when, error, lines, oom, killed, awaited, lingers, first))

    def _take_output(self, stream: str, data: bytes, last: bool) -> None:
        now = time.time()
        if data := self._streams[stream].mask(data, last):
            self._tell(ev.Output(*self._who, stream, now, data))
        text = self._streams[stream].whole_lines(data, last)
        own_lines = (line for line in text[-65536:].splitlines() if line.strip() and not _CHATTER.match(line))
        self._last_lines.extend(line[:1000] for line in own_lines)
        self._take_points(self._lines.read(text), now)

    def _take_points(self, points: Iterable[Point], now: float) -> None:
        for step, values in points:
            self._printed.append((now, step, values))
            if step >= self._lines.hook.step or self._lines.is_told_steps:  # else noted, at its true time
                self._note_step(step, now)
            self._casualties.printed_a_step(now)

    def _note_step(self, step: int, when: float) -> None:
        self._staging.note_step(step, when)
        if self._drill:
            self._drill.saw_step(step, self.pid)

    def _emit_printed(self, until: float) -> None:
        for text in self._lines.take_notices():
            self._tell(ev.Remark(*self._who, text))
        if self._lines.total != self._total_steps and not self._lines.is_told_steps:
            self._total_steps = self._lines.total
            self._tell(ev.Planned(*self._who, self._total_steps))
        points: list[ev.Point] = []
        while self._printed and self._printed[0][0] <= until:
            when, step, values = self._printed.popleft()
            new = {name: value for name, value in values.items() if name not in self._reported_names}
            if new or not self._reported_names:
                points.append((when, step, new))
        if points:
            counter = self._lines.counter
            self._tell(ev.Metrics(*self._who, points, (counter.first_epoch, counter.epoch_length)))

    def _hear_from_programs(self) -> None:
        seen_at, self._looked_at = self._looked_at, time.time()
        self._read_messages()
        gone = [pid for pid in self._casualties.running if not self.channel.is_held_by(pid)]
        if gone and not self._was_signalled:
            self._read_messages()  # their last words, if they had any
            for pid in gone:
                self._casualties.vanished(pid, seen_at)

    def _read_messages(self) -> None:
        if (read := self._messages.tell()) > self._freed_messages + _KEPT_MESSAGE_BYTES:
            self._freed_messages = read
            files.free_up_to(self.channel.messages, read)
        while line := self._messages.readline():
            if not line.endswith(b"\n"):
                self._messages.seek(-len(line), 1)
                return
            with contextlib.suppress(ValueError):  # torn by a full disk
                if line.startswith(shell.MARK.encode()):
                    self._take_failed_line(shell.FailedLine.parse(line.decode(errors="replace")))
                else:
                    self._take_message(json.loads(line))

    def _take_failed_line(self, line: shell.FailedLine) -> None:
        if self._was_signalled:
            return
        for pid in list(self._casualties.running) if line.code >= 124 else ():
            if not self.channel.is_held_by(pid):
                self._casualties.vanished(pid, self._looked_at - _MESSAGE_SECONDS)
        self._casualties.line_failed(line, time.time())

    def _take_message(self, message: dict[str, Any]) -> None:
        kind, pid = message.pop("kind"), message.pop("pid")
        if kind == "joined" or (kind in ("framework", "metrics") and self.pid != self._trainer_pid):
            self._trainer_pid = pid
        if kind in ("joined", "wakeable") and pid in self._waking:
            self._waking.pop(pid).cancel()
        if kind in ("joined", "optimizer", "metrics", "checkpoint"):
            self._casualties.trains(pid, joined=kind == "joined")
        if event := self._event_of(kind, pid, message):
            self._tell(event)

    def _event_of(self, kind: str, pid: int, message: dict[str, Any]) -> ev.Event | None:
        """Acts on a message, and returns what the driver is to hear of it."""
        who, is_main = self._who, pid == self.process.pid
        match kind:
            case "began" if not is_main:  # whose exit code we see ourselves
                is_traced = self._is_traced and message["shell"] == self.process.pid
                self._casualties.began(Program(pid=pid, is_traced=is_traced, **message["program"]))
            case "ended":
                self._casualties.ended(pid, message["time"])
            case "error":
                self._error = cast(ev.ProgramError, message)
                self._casualties.ended(pid, message["time"], self._error)
                # The process may linger in its framework's shutdown, or a pipe may hide its exit code.
                if is_main or message["joined"]:
                    self._error_to_announce = self._error
            case "phase" if message["phase"] == ev.Phase.CONTINUING:
                self._emit_printed(math.inf)  # a late step would end that phase
            case "wakeable":
                self._waking[pid] = asyncio.ensure_future(waking.wake_from_long_sleeps(pid))
            case "checkpoint":
                self._emit_printed(math.inf)  # they may decide which checkpoint is the best
                self._staging.add(message["step"], message["folder"], message.get("is_part", False))
            case "metrics":
                values = self._lines.admit(message["values"])
                self._reported_names.update(values)
                self._lines.follow(message["step"])
                self._note_step(message["step"], message["time"])
                return ev.Metrics(*who, [(message["time"], message["step"], values)])
            case "model_step" if not self._lines.is_told_steps:
                self._lines.hook.hear(message)
                if step := self._lines.hook.step:
                    self._note_step(step, message["time"])
            case "weights" if self._drill:
                self._drill.note(sample=message["sample"])
            case "image":
                try:
                    file = files.describe(self.channel.folder / Path(message["file"]).name, message["name"])
                except OSError as error:
                    return ev.ImageLost(*who, message["step"], str(error))
                return ev.ImageStaged(*who, message["step"], file)
            case "barrier":
                self._waiting_pids.append(pid)
                return ev.AtBarrier(*who, is_main)
        return _PASSED_ON[kind](who, message) if kind in _PASSED_ON else None
