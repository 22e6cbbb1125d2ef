"""The logs of all ranks, merged by time, as a stream."""

from __future__ import annotations

import heapq
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Sized
from dataclasses import dataclass

from ranklaunch.store import logs
from ranklaunch.store.logs import SCHEDULER, Block, LogCursor, Source
from ranklaunch.store.run import LIVE_STATES, RunFolder
from ranklaunch.views.terminal import displayed_lines

LEVELS = ("debug", "info", "warning", "error")
_LEVEL_WORD = re.compile(
    r"\b(DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL)\b|\w(Warning): |^[\w.]*(Error|Exception)(?::|$)"
    r"|^([IWEF])\d{4} \d\d:"  # glog, as in Paddle
)
_LEVEL_BY_INITIAL = {"D": 0, "I": 1, "W": 2, "E": 3, "C": 3, "F": 3}


@dataclass(frozen=True)
class Selection:
    ranks: Collection[int] | None = None
    attempt: int | None = None
    stream: str | None = None
    first_attempt: int = 1

    def __contains__(self, source: Source) -> bool:
        return (
            (self.ranks is None or source.rank in self.ranks)
            and self.attempt in (None, source.attempt)
            and self.stream in (None, source.stream)
            and source.attempt >= self.first_attempt
        )


class LogReader:
    def __init__(self, run: RunFolder, selection: Selection) -> None:
        self._run, self._selection = run, selection
        self._cursors: dict[Source, LogCursor] = {}

    def new_blocks(self, to_the_end: bool, last_lines_last: bool = False) -> Iterator[Block]:
        """What has come since the last call. An earlier attempt is always read to its end."""
        found = logs.sources(self._run.logs)
        for source in found:
            if source in self._selection and source not in self._cursors:
                self._cursors[source] = LogCursor(self._run.logs, source)
        by_attempt: dict[int, list[LogCursor]] = {}
        for source, cursor in sorted(self._cursors.items()):
            by_attempt.setdefault(source.attempt, []).append(cursor)
        for attempt, cursors in sorted(by_attempt.items()):
            complete = to_the_end or attempt < found[-1].attempt
            yield from heapq.merge(
                *(_blocks(c, complete, not last_lines_last) for c in cursors), key=lambda b: b.time
            )
            if complete:
                yield from sorted(block for cursor in cursors for block in cursor.last_line())

    def skip_to_the_last(self, count: int, lines_of: Callable[[Block], Sized]) -> None:
        """At least so many lines are left to read, if there are as many. It reads little more than those."""
        root, found = self._run.logs, dict[int, int]()  # the lines, by attempt
        for source in reversed([source for source in logs.sources(root) if source in self._selection]):
            path, window, lines = LogCursor(root, source).path, 128 * count, 0
            start = size = os.path.getsize(path)
            is_needed = sum(number for attempt, number in found.items() if attempt > source.attempt) < count
            while is_needed and start and lines < count:
                start, window = logs.start_of_line(path, max(0, size - window)), 4 * window
                lines = sum(len(lines_of(block)) for block in LogCursor(root, source, start).blocks(True))
            found[source.attempt] = found.get(source.attempt, 0) + lines
            self._cursors[source] = LogCursor(root, source, start)

    def open_lines(self) -> list[tuple[Source, bytes]]:
        return [(source, cursor.open_line) for source, cursor in self._cursors.items() if cursor.open_line]

    def all_blocks(self, follow: bool, raw: bool) -> Iterator[Block]:
        """In raw bytes a line without its newline comes last, where nothing is glued to it."""
        while follow and self._run.status()["state"] in LIVE_STATES:
            yield from self.new_blocks(False, raw)
            time.sleep(0.2)
        yield from self.new_blocks(True, raw)


class LineFilter:
    def __init__(self, level: str | None, pattern: re.Pattern[str] | None) -> None:
        self._least = LEVELS.index(level) if level else 0
        self._pattern = pattern
        self._levels: dict[Source, int] = {}

    def lines(self, block: Block) -> list[str]:
        lines = displayed_lines(block.data)
        if self._least:
            lines = [line for line in lines if self.level(block.source, line) >= self._least]
        return list(filter(self._pattern.search, lines)) if self._pattern else lines

    def level(self, source: Source, line: str) -> int:
        """Its place in `LEVELS`. Give it a stream's lines in their order."""
        if line.startswith("Traceback (most recent call last)"):
            level = 3
        elif line.startswith((" ", "\t")):
            level = self._levels.get(source, 1)  # it continues the line before
        elif word := _LEVEL_WORD.search(line[:120]):
            level = _LEVEL_BY_INITIAL[(word[1] or word[2] or word[3] or word[4])[0]]
        else:
            level = 1
        self._levels[source] = level
        return level


def tag(block: Block) -> str:
    attempt, rank, stream = block.source
    clock = f"{time.strftime('%m-%d %H:%M:%S', time.localtime(block.time))}.{int(block.time % 1 * 1000):03}"
    return f"{clock} [{'scheduler' if rank == SCHEDULER else f'rank {rank}'} attempt {attempt} {stream}] "


def _blocks(cursor: LogCursor, complete: bool, with_last_line: bool) -> Iterator[Block]:
    yield from cursor.blocks(complete)
    if complete and with_last_line:
        yield from cursor.last_line()
