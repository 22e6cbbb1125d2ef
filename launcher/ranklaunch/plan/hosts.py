"""Hosts as people write them: with commas, with slots, as ranges, or in a hostfile."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ranklaunch.errors import InputError
from ranklaunch.spec.limits import MAX_RANKS

_ENTRY = re.compile(r"(?:[^,\[\]]|\[[^\[\]]*\])*")  # up to a comma outside brackets
_RANGES = re.compile(r"\[([0-9, -]*)\]")
_NAME = re.compile(r"[\w.%@:][\w.%@:+-]*")
_SLOTS = re.compile(r"\s+(max[_-])?slots\s*=\s*([0-9]{1,9})\b", re.I)
_SSH_PORT, _MOST_SLOTS = 22, 512
_FORMS = "Write distinct names as a,user@b, as a:8 or as node[01-04], or name a hostfile."


class Hosts(NamedTuple):
    names: list[str]
    slots: list[int]  # of those that state theirs


def of_list(text: str, source: str = "--hosts") -> Hosts:
    found = list(itertools.islice(_entries(text, source), MAX_RANKS + 1))
    if twice := [name for name, count in Counter(name for name, _ in found).items() if count > 1]:
        raise InputError(f"{source} names {twice[0]} twice. {_FORMS}")
    return _checked(dict(found), source)


def of_file(text: str, source: str) -> Hosts:
    """A host that is listed again has more slots, as in the files of MPI and PBS."""
    lines = ((number, line.partition("#")[0].strip()) for number, line in enumerate(text.splitlines(), 1))
    entries = (entry for number, line in lines if line for entry in _entries(line, f"{source}:{number}"))
    found: dict[str, int] = {}
    for name, slots in itertools.islice(entries, MAX_RANKS + 1):
        found[name] = (found[name] or 1) + (slots or 1) if name in found else slots
    return _checked(found, source)


def _checked(slots: dict[str, int], source: str) -> Hosts:
    if not 0 < len(slots) <= MAX_RANKS:
        raise InputError(f"{source} must name from 1 to {MAX_RANKS:,} hosts. {_FORMS}")
    return Hosts(list(slots), list(filter(None, slots.values())))


def _entries(text: str, place: str) -> Iterator[tuple[str, int]]:
    """Each name with its slots, or 0."""
    position = 0
    while position <= len(text):
        entry = _ENTRY.match(text, position)
        assert entry is not None
        position, word = entry.end() + 1, entry[0].strip()
        stated = sorted((bool(is_limit), int(count)) for is_limit, count in _SLOTS.findall(word))
        word, slots = _SLOTS.sub("", word), stated[0][1] if stated else None
        if slots is None and (with_colon := re.fullmatch(r"([^:]+):\s*([0-9]{1,9})", word)):
            word, slots = with_colon[1], int(with_colon[2])
            if slots == _SSH_PORT or slots > _MOST_SLOTS:
                remedy = "A port goes into your ssh configuration."
                raise InputError(f"{place}: the number in {word}:{slots} would count its ranks. {remedy}")
        for name in _expanded(word, place):
            is_cut_short = text[entry.end() : position] not in (",", "")
            if not _NAME.fullmatch(name) or name.count(":") == 1 or slots == 0 or is_cut_short:
                raise InputError(f"{place}: cannot read {text[entry.start() : position][:100]!r}. {_FORMS}")
            yield name, slots or 0


def _expanded(word: str, place: str) -> Iterator[str]:
    if not (ranges := _RANGES.search(word)) or word.count("[") > 8:
        yield word
        return
    for span in ranges[1].replace(" ", "").split(","):
        ends = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", span)
        if not ends or int(ends[2] or ends[1]) < int(ends[1]):
            raise InputError(f"{place}: {ranges[0][:100]} is no range. Write it as [01-04] or [1,3-5].")
        for number in range(int(ends[1]), int(ends[2] or ends[1]) + 1):
            filled = f"{word[: ranges.start()]}{number:0{len(ends[1])}}{word[ranges.end() :]}"
            yield from _expanded(filled, place)
