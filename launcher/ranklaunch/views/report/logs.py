"""As much of the logs as fits the page: of a long stream, its start and its end."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jinja2.utils import htmlsafe_json_dumps

from ranklaunch.store.logs import SCHEDULER, Block, LogCursor, Source, sources
from ranklaunch.store.paths import is_inside
from ranklaunch.store.run import RunFolder
from ranklaunch.views.folding import NOISE
from ranklaunch.views.logs import LineFilter
from ranklaunch.views.terminal import displayed_lines

LONGEST_LINE = 2000
_LEAST_BYTES_A_STREAM = 8 << 10
_GAP = -1  # in place of a level


class Line(NamedTuple):
    time: float
    stream: int  # its place in `Excerpt.streams`
    level: int
    is_noise: bool  # the console folds it away
    text: str


@dataclass
class Excerpt:
    streams: list[Source]
    lines: list[Line]
    shortened: int  # streams without their middle
    left_out: int  # whole streams


def excerpt(run: RunFolder, notable: Collection[int], budget: int) -> Excerpt:
    """`budget` is in bytes of the page. Notable ranks and late attempts are the last to be left out."""
    root = run.logs
    found = [source for source in sources(root) if is_inside(run.path, Path(LogCursor(root, source).path))]
    found.sort(key=lambda s: (s.rank not in notable, s.rank != 0, -s.attempt, s.rank == SCHEDULER, s.rank))
    chosen = sorted(found[: max(2, budget // _LEAST_BYTES_A_STREAM)])
    result = Excerpt(chosen, [], 0, len(found) - len(chosen))
    sizes = (os.path.getsize(LogCursor(root, source).path) for source in chosen)
    smallest_first = sorted((size, index) for index, size in enumerate(sizes))
    for done, (size, index) in enumerate(smallest_first):  # what a short stream leaves goes to the longer
        lines = _both_ends(root, chosen[index], index, size, budget // (len(chosen) - done))
        budget -= sum(map(_cost, lines))
        result.lines += lines
        result.shortened += any(line.level == _GAP for line in lines)
    result.lines.sort(key=lambda line: (chosen[line.stream].attempt, line.time))
    return result


def _both_ends(root: Path, source: Source, index: int, size: int, share: int) -> list[Line]:
    def read(start: int, end: int) -> list[Line]:
        return _lines(_between(root, source, start, end), index)

    is_read_whole = size <= share
    first = read(0, size if is_read_whole else share // 4)
    head = _fitting(first, share // 4)
    rest = first[len(head) :] if is_read_whole else read(size - share * 3 // 4, size)
    tail = _fitting(reversed(rest), share - sum(map(_cost, head)))[::-1]
    if is_read_whole and len(tail) == len(rest):
        return first
    when = (head[-1:] or rest or first)[0].time
    return [*head, Line(when, index, _GAP, False, "… the middle of this stream is left out …"), *tail]


def _between(root: Path, source: Source, start: int, end: int) -> list[Block]:
    """Without reading what lies before. A line that is cut at either place is dropped, unless alone."""
    cursor, blocks, left = LogCursor(root, source, start), [], end - start
    for block in cursor.blocks(complete=True):
        blocks.append(block._replace(data=block.data[: block.data.rfind(b"\n", 0, left) + 1 or left]))
        left -= len(block.data)
        if left <= 0:
            break
    else:
        blocks += cursor.last_line()
    if start and blocks and (rest := blocks[0].data.partition(b"\n")[2]):
        blocks[0] = blocks[0]._replace(data=rest)
    elif start and len(blocks) > 1:
        del blocks[0]
    return blocks


def _lines(blocks: Iterable[Block], stream: int) -> list[Line]:
    level = LineFilter(None, None).level
    return [
        Line(round(when, 3), stream, level(source, text), bool(NOISE.match(text)), _shortened(text))
        for when, source, data in blocks
        for text in displayed_lines(data)
    ]


def _fitting(lines: Iterable[Line], room: int) -> list[Line]:
    fitting = []
    for line in lines:
        room -= _cost(line)
        if room < 0:
            break
        fitting.append(line)
    return fitting


def _cost(line: Line) -> int:
    return len(htmlsafe_json_dumps(line))


def _shortened(text: str) -> str:
    more = len(text) - LONGEST_LINE
    return f"{text[:LONGEST_LINE]} … ({more} more characters)" if more > 0 else text
