"""Typed reading of a table's JSON objects. Problems are collected, and what is forgiven is cleaned."""

import difflib
import ipaddress
import json
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ranklaunch.plan.ranktable.model import JsonObject

LARGEST_NUMBER = 2**32 - 1


@dataclass
class Findings:
    verify_addresses: bool = True
    problems: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    cleaned: list[str] = field(default_factory=list)  # places


class Fields:
    """One JSON object. A read gives None for a value that is absent or wrong, and records why."""

    def __init__(self, data: JsonObject, path: str, findings: Findings) -> None:
        self.data = data
        self.path = path
        self.findings = findings

    def place(self, key: str) -> str:
        return ".".join(part for part in (self.path, key) if part)

    def problem(self, key: str, message: str) -> None:
        self.findings.problems.append(f"{self.place(key)}: {message}")

    def has(self, key: str) -> bool:
        """Whether the key is there; another letter case and blanks around it are put right."""
        if key not in self.data:
            spelled = next((other for other in self.data if other.strip().lower() == key), None)
            if spelled is None:
                return False
            self._clean(key, self.data.pop(spelled))
        return True

    def is_blank(self, key: str) -> bool:
        return not self.has(key) or (isinstance(self.data[key], str) and not self.data[key].strip())

    def text(self, key: str, required: bool = True) -> str | None:
        if not self._present(key, required):
            return None
        value = self.data[key]
        if not isinstance(value, str):
            remedy = f'Write "{value}".' if type(value) in (int, float) else "Write a value in double quotes."
            self.problem(key, f"must be a string, not {shown(value)}. {remedy}")
            return None
        if value != value.strip():
            self._clean(key, value.strip())
        if required and not value.strip():
            self.problem(key, "is empty. Fill it in.")
        return value.strip() or None

    def word(self, key: str, choices: Sequence[str], required: bool = True) -> str | None:
        value = self.text(key, required)
        if value is None:
            return None
        for choice in choices:
            if choice.lower() == value.lower():
                if choice != value:
                    self._clean(key, choice)
                return choice
        letters = "" if value.isascii() else ", in plain ASCII letters"
        self.problem(key, f"{shown(value)} is not known. Write {' or '.join(map(shown, choices))}{letters}.")
        return None

    def quoted_number(
        self, key: str, required: bool = True, low: int = 0, high: int = LARGEST_NUMBER
    ) -> int | None:
        value = self.text(key, required)
        if value is None:
            # An unquoted number has been reported; using it lets the checks that need it go on.
            raw = self.data.get(key)
            return raw if type(raw) is int and low <= raw <= high else None
        if not re.fullmatch("[0-9]{1,20}", value) or not low <= int(value) <= high:
            self._out_of_range(key, low, high)
            return None
        if value != str(int(value)):
            self._clean(key, str(int(value)))
        return int(value)

    def integer(
        self, key: str, required: bool = True, low: int = 0, high: int = LARGEST_NUMBER
    ) -> int | None:
        if not self._present(key, required):
            return None
        value = self.data[key]
        if isinstance(value, str):
            self.problem(key, f"must be an integer in version 2.0, not {shown(value)}. Use no quotes.")
        elif type(value) is not int or not low <= value <= high:
            self._out_of_range(key, low, high)
        else:
            return value
        return None

    def address(self, key: str, required: bool = False) -> str | None:
        value = self.text(key, required)
        if value and self.findings.verify_addresses and ip_version(value) is None:
            self.problem(key, f"{shown(value)} is not a usable IP address. Write the full, real address.")
            return None
        return value

    def items(self, key: str, required: bool = True) -> list[Any]:
        """A list, which must hold something if it is required."""
        if not self._present(key, required):
            return []
        value = self.data[key]
        if value is not None and not isinstance(value, list):
            self.problem(key, f"must be a list, not {shown(value)}. Put its entries between [ and ].")
            return []
        if required and not value:
            self.problem(key, "is empty. List at least one entry.")
        return value or []

    def objects(self, key: str, required: bool = True) -> list["Fields"]:
        entries = []
        for index, item in enumerate(self.items(key, required)):
            if isinstance(item, dict):
                entries.append(Fields(item, self.place(f"{key}[{index}]"), self.findings))
            else:
                self.problem(f"{key}[{index}]", f"must be an object, not {shown(item)}. Write {{...}}.")
        return entries

    def check_count(self, key: str, stated: int | None, actual: int, what: str) -> None:
        if stated is not None and stated != actual:
            self.problem(key, f"says {stated}, but {what} has {actual}. Correct the count or the list.")

    def _present(self, key: str, required: bool) -> bool:
        if self.has(key):
            return True
        if required:
            near = difflib.get_close_matches(key, self.data, n=1, cutoff=0.85)
            self.problem(key, "is missing. Add it" + (f", or rename {shown(near[0])}." if near else "."))
        return False

    def _out_of_range(self, key: str, low: int, high: int) -> None:
        limit = f"from {low} to {high}" if high < LARGEST_NUMBER else f"of {low} or more"
        self.problem(key, f"cannot be {shown(self.data[key])}. Write a whole number {limit}.")

    def _clean(self, key: str, value: Any) -> None:
        self.data[key] = value
        self.findings.cleaned.append(self.place(key))


def check_unique(values: Iterable[tuple[Fields, Hashable | None]], key: str, what: str, remedy: str) -> None:
    first: dict[Hashable, Fields] = {}
    for entry, value in values:
        if value is not None and first.setdefault(value, entry) is not entry:
            entry.problem(key, f"duplicate {what} {value}, also at {first[value].path}. {remedy}")


def check_ranks(ranks: Sequence[tuple[Fields, int | None]]) -> None:
    """Ranks are 0 to N-1, each once."""
    remedy = f"Number the {len(ranks)} devices from 0 to {len(ranks) - 1}, each once."
    check_unique(ranks, "rank_id", "rank", remedy)
    unused = sorted(set(range(len(ranks))) - {rank for _, rank in ranks})
    for entry, rank in ranks:
        if rank is not None and rank >= len(ranks):
            gap = ", ".join(map(str, unused[:8])) + (", ..." if len(unused) > 8 else "")
            entry.problem("rank_id", f"rank {rank} leaves a gap: no device has rank {gap}. {remedy}")


def ip_version(text: str) -> int | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return None if address.is_unspecified else address.version


def canonical(address: str) -> str:
    """One spelling for each address, of the many that IPv6 allows."""
    return str(ipaddress.ip_address(address)) if ip_version(address) else address


def shown(value: object) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    is_readable = isinstance(value, str) and value.isprintable()
    text = json.dumps(value, ensure_ascii=not is_readable)
    return text if len(text) <= 70 else text[:67] + "..."
