"""Text that people write, however their editor saved it, and ranks and times as people read them."""

import codecs
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ranklaunch.errors import InputError

MAX_FILE_BYTES = 64 << 20


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """The file's text without a byte-order mark and with plain line ends."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise InputError(
            f"{path} is larger than {limit >> 20} MiB, the limit for such a file. Check the path."
        )
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text[:2]:  # UTF-32, or UTF-16 without its mark, which would read as lines that mean nothing
        raise InputError(f"{path}:1: this is not UTF-8 text. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def rank_ranges(numbers: Iterable[int]) -> str:
    """Such as 0-3,6."""
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def numbers_in(ranges: str, below: int) -> list[int] | None:
    """Of text such as 0-3,6. None unless it is numbers and rising ranges, each number below the limit."""
    numbers: list[int] = []
    for part in ranges.split(","):
        ends = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", part)
        if not ends or not int(ends[1]) <= int(ends[2] or ends[1]) < below:
            return None
        numbers += range(int(ends[1]), int(ends[2] or ends[1]) + 1)
    return numbers


def some_of(names: Sequence[str], most: int = 10) -> str:
    """Such as a, b and 3 more."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def duration(seconds: float) -> str:
    """Such as 0.4 ms, 65 ms or 3.2 s."""
    if seconds >= 0.9995:
        return f"{seconds:,.1f} s"
    return f"{seconds * 1000:.{1 if seconds < 0.00995 else 0}f} ms"
