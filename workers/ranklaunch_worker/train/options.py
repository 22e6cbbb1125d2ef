"""Dataclass fields that know which values they take.

The rule sits beside the default, not in the annotation: Python 3.9 cannot evaluate `int | None`.
"""

from __future__ import annotations

import dataclasses
import difflib
import math
import os
import re
import sys
from collections.abc import Collection, Iterable
from typing import Any, Callable, Union

Span = Union[int, str]  # a number of steps, or text such as "2 epochs"
_EPOCHS = re.compile(r"(\d{1,9}(?:\.\d+)?) ?epochs?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Rule:
    expected: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any]
    choices: tuple[str, ...] = ()
    is_path: bool = False


def integer(default: int | None, *, least: int) -> Any:
    return _field(default, Rule(f"a whole number of at least {least}", lambda v: is_whole(v, least), int))


def positive(default: float | None) -> Any:
    return _number(default, "a finite number above 0", lambda value: value > 0)


def non_negative(default: float | None) -> Any:
    return _number(default, "a finite number of at least 0", lambda value: value >= 0)


def fraction(default: float | None) -> Any:
    return _number(default, "a number of at least 0 and below 1", lambda value: 0 <= value < 1)


def flag(default: bool) -> Any:
    return _field(default, Rule("true or false", lambda value: isinstance(value, bool), bool))


def choice(default: str | None, among: Iterable[str]) -> Any:
    """Any letter case is taken, and becomes the spelling given here."""
    names = tuple(among)

    def spelt(value: Any) -> str | None:
        return spelling_of(value, names) if isinstance(value, str) else None

    return _field(default, Rule(f"one of {', '.join(names)}", lambda v: spelt(v) is not None, spelt, names))


def spelling_of(word: str, known: Collection[str]) -> str | None:
    return word if word in known else next((name for name in known if name.lower() == word.lower()), None)


def path(default: str | None = None) -> Any:
    """A file or folder on the ranks' nodes. A relative one starts at the workdir."""
    return _field(default, Rule("a path, or ${inputs.NAME}", _is_path, os.path.expanduser, is_path=True))


def span(default: Span | None) -> Any:
    def accepts(value: Any) -> bool:
        return is_whole(value, 0) or (isinstance(value, str) and bool(_EPOCHS.fullmatch(value)))

    return _field(default, Rule("a whole number of steps, or text such as '2 epochs'", accepts, lambda v: v))


def texts(default: tuple[str, ...] = ()) -> Any:
    return listed(default, "a list of names", _is_text)


def rising_integers(default: tuple[int, ...] | None, *, length: int | None = None) -> Any:
    def accepts(value: Any) -> bool:
        is_list = isinstance(value, (list, tuple)) and all(is_whole(item, 1) for item in value)
        return is_list and list(value) == sorted(value) and len(value) == (length or len(value) or 1)

    expected = f"a list of {length or 'one or more'} rising whole numbers from 1"
    return _field(default, Rule(expected, accepts, tuple))


def listed(default: tuple[Any, ...] | None, expected: str, accepts_item: Callable[[Any], bool]) -> Any:
    def accepts(value: Any) -> bool:
        return isinstance(value, (list, tuple)) and all(map(accepts_item, value))

    return _field(default, Rule(expected, accepts, tuple))


def in_steps(length: Span, steps_per_epoch: int) -> int:
    if isinstance(length, int):
        return length
    match = _EPOCHS.fullmatch(length)
    assert match is not None
    epochs = float(match[1])
    return max(1, round(epochs * steps_per_epoch)) if epochs else 0


def is_whole(value: object, least: float) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def rule_of(field: dataclasses.Field[Any]) -> Rule:
    """A plain field, such as `width: int = 32`, takes values of its default's type."""
    default = field.default
    if "rule" in field.metadata:
        rule: Rule = field.metadata["rule"]
        return rule
    if isinstance(default, bool):
        return rule_of(flag(default))
    if isinstance(default, int):
        return Rule("a whole number", lambda value: is_whole(value, -math.inf), int)
    if isinstance(default, float):
        return rule_of(_number(default, "a finite number", lambda value: True))
    if isinstance(default, str):
        return Rule("text", lambda value: isinstance(value, str), str)
    return Rule("anything", lambda value: True, lambda value: value)


def complaint(rule: Rule, value: object) -> str | None:
    """What is wrong with `value` under this rule, if anything."""
    if value is None or rule.accepts(value):
        return None
    return f"must be {rule.expected}, not {value!r}{suggestion(str(value), rule.choices)}"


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


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_path(value: object) -> bool:
    return _is_text(value) and "://" not in str(value) and "\0" not in str(value)


def _field(default: object, rule: Rule) -> Any:
    return dataclasses.field(default=default, metadata={"rule": rule})
