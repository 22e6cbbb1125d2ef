"""What a foreground run shows. It follows the run folder in a thread, so a stuck terminal stalls nothing."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections import deque
from typing import Any

from ranklaunch.errors import LaunchError
from ranklaunch.store.run import RunFolder
from ranklaunch.text import rank_ranges
from ranklaunch.views import summary
from ranklaunch.views.folding import Folder
from ranklaunch.views.logs import LogReader, Selection
from ranklaunch.views.terminal import displayed_lines, harmless

_REFRESH_SECONDS = 0.25
_PROGRESS_SECONDS = 5.0
_BAR_SECONDS = 30.0
_LINES_PER_REFRESH = 2000
_START_UP = {"connecting": "ranks are connecting", "preparing": "ranks are connected; building and compiling"}
STDOUT, STDERR = 1, 2


def write(descriptor: int, text: str) -> None:
    """A closed terminal or pipe must not end the job."""
    data = f"{harmless(text)}\n".encode(errors="backslashreplace")
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]


def show_outcome(status: dict[str, Any], descriptor: int) -> None:
    if status["cause"]:
        write(STDERR, f"\nlaunch: failed: {summary.cause_text(status['cause'])}\n")
    write(descriptor, summary.closing(status))


class Console:
    def __init__(self, run: RunFolder, rank_output: int = STDOUT, from_its_beginning: bool = False) -> None:
        self._run, self._rank_output = run, rank_output
        self._events = run.events()
        earlier_attempts = 0
        if not from_its_beginning:
            deque(self._events, maxlen=0)  # those of an earlier driver
            earlier_attempts = run.stored_status()["attempts"]
        self._logs = LogReader(run, Selection(first_attempt=earlier_attempts + 1))
        self._folder = Folder()
        self._began = time.time()
        self._phases: set[tuple[int, str]] = set()
        self._shown_step: tuple[int, int | None] | None = None
        self._progress_at = -math.inf
        self._bars_at = time.monotonic()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self) -> Console:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        if self._folder.hidden:
            self._remark(
                f"{self._folder.hidden} lines of framework noise were folded; `launch logs` has them"
            )

    def _follow(self) -> None:
        last = False
        while not last:
            last = self._done.wait(_REFRESH_SECONDS)
            with contextlib.suppress(OSError, LaunchError):  # the driver reports trouble with the folder
                status = self._run.stored_status()
                self._show_logs(len(status["ranks"]), last)
                for event in self._events:
                    self._show_event(event)
                self._show_progress(status, last)

    def _show_logs(self, world_size: int, last: bool) -> None:
        now, room, skipped = time.monotonic(), _LINES_PER_REFRESH, 0
        for block in self._logs.new_blocks(to_the_end=last):
            lines = displayed_lines(block.data) if room > 0 else []
            for line in lines[:room]:
                self._folder.add(block.source.rank, line, now)
            skipped += max(0, len(lines) - room) if lines else block.data.count(b"\n")
            room = max(0, room - len(lines))
        if now - self._bars_at > _BAR_SECONDS:
            self._bars_at = now
            for source, data in self._logs.open_lines():
                if b"\r" in data:
                    self._folder.add(source.rank, displayed_lines(data)[0], now)
        if lines := self._folder.due(math.inf if last or skipped else now, world_size):
            write(self._rank_output, "\n".join(lines))
        if skipped:
            self._remark(f"{skipped:,} more lines came too fast to show; `launch logs` has them")

    def _show_event(self, event: dict[str, Any]) -> None:
        kind, when = event["kind"], event["time"]
        if kind in ("note", "warning"):
            self._remark(f"WARNING: {event['text']}" if kind == "warning" else event["text"], when)
        elif kind == "attempt":
            start = "" if event["from_step"] is None else f" from the checkpoint of step {event['from_step']}"
            self._remark(
                f"attempt {event['attempt']}: starting rank {rank_ranges(range(event['ranks']))}{start}", when
            )
        elif kind == "checkpoint":
            self._remark(
                f"checkpoint of step {event['step']} is stored ({event['bytes'] / 1e6:,.1f} MB)", when
            )
        elif kind == "restart":
            self._remark(f"attempt {event['attempt']} failed: {summary.cause_text(event['cause'])}", when)
            self._remark(f"restarting in {event['delay']:g} s" if event["delay"] else "restarting", when)

    def _show_progress(self, status: dict[str, Any], last: bool) -> None:
        attempt, phases = status["attempts"], {row["phase"] for row in status["ranks"]}
        for phase, text in _START_UP.items():
            if phases == {phase} and (attempt, phase) not in self._phases:
                self._phases.add((attempt, phase))
                self._remark(text)
        has_new_step = self._shown_step != (attempt, status["step"]) and any(
            row["step"] is not None for row in status["ranks"]
        )
        if has_new_step and not last and time.monotonic() - self._progress_at >= _PROGRESS_SECONDS:
            self._shown_step, self._progress_at = (attempt, status["step"]), time.monotonic()
            self._remark(summary.progress(status))

    def _remark(self, text: str, when: float | None = None) -> None:
        write(STDERR, f"[launch {summary.clock((when or time.time()) - self._began)}] {text}")
