"""From text to JSON values, with the slips of hand editing named by line."""

import json
import re
from collections.abc import Iterator

from ranklaunch.errors import InputError
from ranklaunch.plan.ranktable.model import JsonObject

_PROBLEMS_SHOWN = 50  # one habit, such as unquoted numbers, is thousands of problems in a large table
# Strings come first, so that what is inside them is never taken for syntax.
_TOKEN = re.compile(
    r"""(?P<string>"(?:[^"\\\n]|\\.)*")(?P<colon>\s*:)?
      | (?P<comment>//[^\n]*|\#[^\n]*|/\*(?s:.*?)(?:\*/|\Z))
      | (?P<comma>,(?=\s*[}\]]))
      | (?P<constant>\b(?:NaN|Infinity)\b)
      | [{}\n]""",
    re.VERBOSE,
)


def load(text: str, source: str) -> tuple[JsonObject, list[str]]:
    """The top object and any duplicate keys. Raises if the text is not a JSON object."""
    text = text.removeprefix("\ufeff")
    if not text.strip():
        raise InputError(f"{source}: the file is empty. Make a table with `launch ranktable make`.")
    slips = list(_slips(text))
    problems = [problem for problem, _ in slips]
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if not any(breaks_json for _, breaks_json in slips):
            problems.append(_explain(error))
        raise refusal(source, problems) from None
    except (RecursionError, ValueError):
        problem = "a value is nested too deeply or is too long. Check that this is a rank table."
        raise refusal(source, [problem]) from None
    if not isinstance(document, dict):
        raise refusal(source, ["line 1: a rank table is one JSON object. Give the whole table, from { to }."])
    return document, problems


def refusal(source: str, problems: list[str]) -> InputError:
    if len(problems) == 1:
        return InputError(f"{source}: {problems[0]}")
    shown = problems[:_PROBLEMS_SHOWN]
    if len(problems) > len(shown):
        shown.append(f"and {len(problems) - len(shown)} more")
    return InputError("\n  ".join([f"{source}: {len(problems)} problems", *shown]))


def _slips(text: str) -> Iterator[tuple[str, bool]]:
    """Each slip, and whether Python's reader stops at it."""
    line = 1
    open_objects: list[dict[str, int]] = []
    for token in _TOKEN.finditer(text):
        if token["comment"]:
            yield f"line {line}: JSON has no comments, and HCCL refuses them. Delete this one.", True
        elif token["comma"]:
            yield f"line {line}: JSON allows no comma before a closing bracket. Delete it.", True
        elif token["constant"]:
            yield f"line {line}: JSON has no {token[0]}. Write a number or a string.", False
        elif token["colon"] and open_objects:
            key, seen = token["string"], open_objects[-1]
            if key in seen:
                yield f"line {line}: duplicate key {key}, first on line {seen[key]}. Keep one of them.", False
            seen.setdefault(key, line)
        elif token[0] == "{":
            open_objects.append({})
        elif token[0] == "}" and open_objects:
            open_objects.pop()
        line += token[0].count("\n")


def _explain(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 1]
    if not found:
        remedy = "The text ends too early; copy the whole file again."
    elif found in "'\u2018\u2019\u201c\u201d":
        remedy = 'Use plain double quotes (").'
    elif found == "`":
        remedy = "Delete the Markdown fence (```) around the table."
    elif not found.isascii():
        remedy = f"Replace the character U+{ord(found):04X} with a plain ASCII one."
    else:
        remedy = "Check the quotes, commas and brackets there."
    reason = error.msg.removesuffix(" at").removesuffix(" starting")
    return f"line {error.lineno}, column {error.colno}: not valid JSON ({reason}). {remedy}"
