"""Dataclass fields that know which values they take.

The rule sits beside the default, not in the annotation: Python 3.9 cannot evaluate `int | None`.
"""

from __future__ import annotations

import dataclasses
import difflib
import sys
from collections.abc import Iterable
from typing import Any, Callable


@dataclasses.dataclass(frozen=True)
class Rule:
    expected: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any]
    choices: tuple[str, ...] = ()


def integer(default: int | None, *, least: int) -> Any:
    def accepts(value: Any) -> bool:
        return isinstance(value, int) and not isinstance(value, bool) and value >= least

    return _field(default, Rule(f"a whole number of at least {least}", accepts, int))


def positive(default: float | None) -> Any:
    return _number(default, "a finite number above 0", lambda value: value > 0)


def non_negative(default: float) -> Any:
    return _number(default, "a finite number of at least 0", lambda value: value >= 0)


def fraction(default: float) -> Any:
    return _number(default, "a number of at least 0 and below 1", lambda value: 0 <= value < 1)


def flag(default: bool) -> Any:
    return _field(default, Rule("true or false", lambda value: isinstance(value, bool), bool))


def choice(default: str, among: Iterable[str]) -> Any:
    names = tuple(among)
    return _field(default, Rule(f"one of {', '.join(names)}", lambda value: value in names, str, names))


def complaint(field: dataclasses.Field[Any], value: object) -> str | None:
    """What is wrong with `value` for this field, if anything."""
    rule: Rule = field.metadata["rule"]
    if (value is None and field.default is None) or rule.accepts(value):
        return None
    return f"must be {rule.expected}, not {value!r}{suggestion(str(value), rule.choices)}"


def converted(field: dataclasses.Field[Any], value: object) -> Any:
    return None if value is None else field.metadata["rule"].convert(value)


def suggestion(word: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean '{near[0]}'?" if near else ""


def _number(default: float | None, expected: str, in_range: Callable[[float], bool]) -> Any:
    def accepts(value: Any) -> bool:
        if isinstance(value, bool) or not isinstance(value, (int, float)):
            return False
        # Unlike math.isfinite, the comparison also copes with an int too large for a float.
        return abs(value) <= sys.float_info.max and in_range(value)

    return _field(default, Rule(expected, accepts, float))


def _field(default: object, rule: Rule) -> Any:
    return dataclasses.field(default=default, metadata={"rule": rule})
