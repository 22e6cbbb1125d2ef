"""What a foreground run shows. It follows the run folder in a thread, so a stuck terminal stalls nothing."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from ranklaunch.errors import LaunchError
from ranklaunch.store.run import LIVE_STATES, RunFolder
from ranklaunch.text import rank_ranges
from ranklaunch.views import summary
from ranklaunch.views.folding import Folder
from ranklaunch.views.logs import LogReader, Selection
from ranklaunch.views.screen import STDERR, STDOUT, Screen, can_hold_a_panel, write
from ranklaunch.views.terminal import displayed_lines

_REFRESH_SECONDS = 0.45
_STREAMS_A_SECOND = 2000  # that are looked at; so a large gang's console is refreshed less often
_PANEL_SECONDS = 0.9  # about once for each tick of its clock
_POLL_SECONDS = 0.5
_PROGRESS_SECONDS = 5.0
_BAR_SECONDS = 30.0
_LINES_PER_REFRESH = 2000
_EARLIER_REMARKS = 10
_START_UP = {"connecting": "ranks are connecting", "preparing": "ranks are connected; building and compiling"}


def show_outcome(status: dict[str, Any], descriptor: int, below_output: bool = True) -> None:
    if status["cause"]:
        write(STDERR, f"\nlaunch: failed: {summary.cause_text(status['cause'], below_output)}\n")
    write(descriptor, summary.closing(status))


class Console:
    """The launcher's remarks, the ranks' output, and the live view or else lines of progress."""

    _shows_output = True

    def __init__(
        self,
        run: RunFolder,
        rank_output: int = STDOUT,
        from_its_beginning: bool = False,
        remarks: int = STDERR,
    ) -> None:
        self._run, self._rank_output, self._remarks = run, rank_output, remarks
        self._events = run.events()
        self._checkpoint: dict[str, Any] | None = None
        self._newest_attempt = earlier_attempts = 0
        if not from_its_beginning:
            deque(self._new_events(), maxlen=0)  # those of an earlier driver
            earlier_attempts = run.stored_status()["attempts"]
        self._logs = LogReader(run, Selection(first_attempt=earlier_attempts + 1))
        self._folder = Folder()
        self._began = time.time()
        self._phases: set[tuple[int, str]] = set()
        self._shown_step: tuple[int, int | None] | None = None
        self._progress_at = -math.inf
        self._bars_at = time.monotonic()
        self._polled: dict[str, Any] | None = None
        self._lines: list[tuple[int, str]] = []  # yet to be written, each with its descriptor
        self._is_read = True
        self._screen = Screen(remarks) if can_hold_a_panel(rank_output, remarks) else None
        self._panel: list[str] = []
        self._panel_of: object = None
        self._panel_at = -math.inf
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self) -> Console:
        if self._screen:
            self._screen.__enter__()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        if self._screen:
            self._screen.__exit__()
        if self._folder.hidden:
            self._remark(
                f"{self._folder.hidden} lines of framework noise were folded; `launch logs` has them"
            )
            self._write_lines()

    def until_ended(self) -> dict[str, Any]:
        """For a run that another process drives. Returns its last status, unless it gives up first."""
        while True:
            status = self._polled = self._run.status()
            if status["state"] not in LIVE_STATES or self._gives_up():
                return status
            time.sleep(_POLL_SECONDS)

    def _gives_up(self) -> bool:
        return False  # its caller owes somebody the job's exit code

    def _follow(self) -> None:
        last, streams, identity = False, 0, None
        while not last:
            last = self._done.wait(max(_REFRESH_SECONDS, streams / _STREAMS_A_SECOND))
            with contextlib.suppress(OSError, LaunchError):  # the driver reports trouble with the folder
                identity = identity or self._polled or self._run.record()
                status = self._polled or {"id": identity["id"]} | self._run.stored_status()
                streams = 2 * len(status["ranks"])
                self._show_logs(len(status["ranks"]), last)
                for event in self._new_events():
                    self._show_event(event)
                self._update_panel(status, last)
                if not self._panel:
                    self._show_progress(status, last)
            self._write_lines()

    def _new_events(self) -> Iterator[dict[str, Any]]:
        for event in self._events:
            if event["kind"] == "checkpoint":
                self._checkpoint = event
            elif event["kind"] == "attempt":
                self._newest_attempt = event["attempt"]
            yield event

    def _update_panel(self, status: dict[str, Any], last: bool) -> None:
        size = self._screen.size() if self._screen else None
        shape, now = (size, status["state"], status.get("phase")), time.monotonic()
        if size is None:
            self._panel = []
        elif last or shape != self._panel_of or now - self._panel_at >= _PANEL_SECONDS:
            from ranklaunch.views.panel import panel  # it needs rich

            until = time.time() if status["state"] in LIVE_STATES else status["heartbeat"]
            self._panel, self._panel_at = panel(status, self._checkpoint, until - self._began, size), now
        self._panel_of = shape

    def _write_lines(self) -> None:
        lines, self._lines = self._lines, []
        if self._screen:
            panel = [] if self._done.is_set() else self._panel
            self._is_read = self._screen.draw([text for _, text in lines], panel)
            return
        for descriptor, group in itertools.groupby(lines, key=lambda line: line[0]):
            self._is_read = write(descriptor, "\n".join(text for _, text in group))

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
            self._lines.append((self._rank_output, "\n".join(lines)))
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
            cause = summary.cause_text(event["cause"], self._shows_output)
            self._remark(f"attempt {event['attempt']} failed: {cause}", when)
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
        # The steps may still be those of the attempt before, since the status is written after the events.
        is_stale = status.get("phase") == "starting" or attempt < self._newest_attempt
        if (
            has_new_step
            and not (last or is_stale)
            and time.monotonic() - self._progress_at >= _PROGRESS_SECONDS
        ):
            self._shown_step, self._progress_at = (attempt, status["step"]), time.monotonic()
            self._remark(summary.progress(status))

    def _remark(self, text: str, when: float | None = None) -> None:
        stamp = summary.clock((when or time.time()) - self._began)
        self._lines.append((self._remarks, f"[launch {stamp}] {text}"))


class Watcher(Console):
    """Joins a run at any time, on stdout. It leaves the ranks' output to `launch logs`."""

    _shows_output = False

    def __init__(self, run: RunFolder) -> None:
        super().__init__(run, STDOUT, from_its_beginning=True, remarks=STDOUT)
        self._polled = run.status()
        self._began = self._polled["created"]
        self._logs = LogReader(run, Selection(ranks=()))
        for event in self._new_events():
            self._show_event(event)
        del self._lines[:-_EARLIER_REMARKS]

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if self._screen and self._polled and self._polled["state"] not in LIVE_STATES:
            self._screen.draw([], self._panel, for_good=True)

    def _gives_up(self) -> bool:
        return not self._is_read
