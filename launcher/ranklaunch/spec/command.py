"""Filling `${params.X}` and `${checkpoint.X}` into the `run` command."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

_PLACEHOLDER = re.compile(r"\$\{((?:params|inputs|checkpoint)\.[^}]*)\}")
_SHELL_TOKEN = re.compile(_PLACEHOLDER.pattern + r"|\$\(|.", re.S)


class Command(NamedTuple):
    argv: list[str]
    variables: dict[str, str]  # values that a shell command refers to


def placeholders(run: str | list[str]) -> list[str]:
    return [name for part in ([run] if isinstance(run, str) else run) for name in _PLACEHOLDER.findall(part)]


def build_command(run: str | list[str], values: Mapping[str, object]) -> Command:
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in values.items()}
    if isinstance(run, list):
        return Command([_PLACEHOLDER.sub(lambda match: texts[match[1]], word) for word in run], {})
    return _shell_command(run, texts)


def _shell_command(run: str, texts: Mapping[str, str]) -> Command:
    """Awkward values travel in variables, so that the shell never reads them as code."""
    variables: dict[str, str] = {}
    script = ""
    contexts = [""]  # the open quotes, brackets and comments, innermost last
    escaped = False
    for match in _SHELL_TOKEN.finditer(run):
        token, context = match[0], contexts[-1]
        if match[1] is not None:
            token = texts[match[1]]
            if shlex.quote(token) != token:
                name = f"LAUNCH_ARGUMENT_{len(variables)}"
                variables[name] = token
                token = {'"': "${%s}", "'": "'\"${%s}\"'"}.get(context, '"${%s}"') % name
        elif escaped:
            pass
        elif token == {"(": ")", "#": "\n"}.get(context, context):
            contexts.pop()
        elif context not in ("'", "#"):
            if token == "$(" or (token == "(" and context != '"'):
                contexts.append("(")
            elif context != '"' and (token in "'\"" or (token == "#" and not script[-1:].strip())):
                contexts.append(token)
        escaped = not escaped and match[0] == "\\" and context not in ("'", "#")
        script += token
    return Command(["bash", "-c", script], variables)
