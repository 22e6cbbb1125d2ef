"""Filling placeholders such as `${params.X}` into the `run` command, and into other fields."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ranklaunch.spec.model import JobSpec

_PLACEHOLDER = re.compile(r"\$\{((?:params|inputs|checkpoint)\.[^}]*|after\.(?:dir|file)|run\.id)\}")
_HERE_DOCUMENT = re.compile(r"<<(?P<dash>-?)[ \t]*(?P<quote>['\"\\]?)(?P<end>[\w.-]+)(?P=quote)?")
_TOKEN = re.compile(rf"{_PLACEHOLDER.pattern}|<<<|{_HERE_DOCUMENT.pattern}|\\.|\$[$('{{]|.", re.S)
_LITERAL_TOKEN = re.compile(rf"{_PLACEHOLDER.pattern}|.", re.S)
_ESCAPING_TOKEN = re.compile(rf"{_PLACEHOLDER.pattern}|\\.|.", re.S)
_CLOSERS = {"'": "'", "$'": "'", '"': '"', "`": "`", "(": ")", "$(": ")", "${": "}"}
# After these, the shell would read inlined text as part of a name or of a brace expansion.
_ABSORBS_TEXT = re.compile(r"([$~]\w*|(?<!\$)\{[^\s}]*)\Z")


class Command(NamedTuple):
    argv: list[str]
    variables: dict[str, str]  # values that a shell command refers to


class _Slot(NamedTuple):
    name: str
    context: str  # the innermost open quote or bracket
    before_redirection: bool


def placeholders(run: str | list[str]) -> list[str]:
    if isinstance(run, str):
        return [piece.name for piece in _pieces(run) if isinstance(piece, _Slot)]
    return [name for word in run for name in _PLACEHOLDER.findall(word)]


def used_placeholders(spec: JobSpec) -> list[str]:
    texts = [] if spec.run else [value for value in spec.params.values() if isinstance(value, str)]
    return (
        placeholders(spec.run or texts)
        + placeholders(spec.resume_args or [])
        + placeholders([*spec.env.values()])
    )


def filled(text: str, values: Mapping[str, object]) -> str:
    """Those without a value stay."""
    return _PLACEHOLDER.sub(
        lambda match: _as_text(values[match[1]]) if match[1] in values else match[0], text
    )


def for_run(spec: JobSpec, run_id: str) -> JobSpec:
    """With what is known before the start filled into `env`, `outputs` and `watch`."""
    values = {"run.id": run_id} | {f"params.{name}": value for name, value in spec.params.items()}
    watch = spec.checkpoints.watch and filled(spec.checkpoints.watch, {"run.id": run_id})
    return spec.model_copy(
        update={
            "env": {name: filled(value, values) for name, value in spec.env.items()},
            "outputs": [filled(pattern, {"run.id": run_id}) for pattern in spec.outputs],
            "checkpoints": spec.checkpoints.model_copy(update={"watch": watch}),
        }
    )


def with_arguments(run: str | list[str], more: str | list[str]) -> str | list[str]:
    if isinstance(run, list):
        return [*run, *(more if isinstance(more, list) else shlex.split(more))]
    return f"{run.rstrip()} {more.strip() if isinstance(more, str) else shlex.join(more)}"


def takes_arguments(run: str) -> bool:
    """Whether words at its end would reach the program that trains, as far as the shell's syntax tells."""
    last_line = run.replace("\\\n", "").strip().rpartition("\n")[2]
    unquoted = re.sub(r"""\\.|'[^']*'|"(\\.|[^"])*"|\$\([^()]*\)""", "x", last_line)
    return not re.search(r"(?<!\|)\|(?!\|)|(^|\s)#|([;&)]|(^|[\s;])(}|done|fi|esac|wait))$", unquoted)


def build_command(run: str | list[str], values: Mapping[str, object]) -> Command:
    texts = {name: _as_text(value) for name, value in values.items()}
    if isinstance(run, list):
        return Command([_PLACEHOLDER.sub(lambda match: texts[match[1]], word) for word in run], {})
    return _shell_command(run, texts) if placeholders(run) else Command(["bash", "-c", run], {})


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shell_command(run: str, texts: Mapping[str, str]) -> Command:
    """Awkward values travel in variables, so that the shell never reads them as code."""
    variables: dict[str, str] = {}
    script = ""
    for piece in _pieces(run):
        if isinstance(piece, str):
            script += piece
            continue
        text = texts[piece.name]
        has_plain_place = piece.context in ("", '"', "'", "(", "$(") and not piece.before_redirection
        if shlex.quote(text) == text and has_plain_place and not _ABSORBS_TEXT.search(script):
            script += text
        else:
            name = f"LAUNCH_ARGUMENT_{len(variables)}"
            variables[name] = text
            script += _reference(name, piece.context)
    return Command(["bash", "-c", script], variables)


def _reference(name: str, context: str) -> str:
    if context in ("'", "$'"):
        return f'\'"${name}"{context}'
    # The second form is one word both inside and outside double quotes.
    return f'"${name}"' if not context else f'${{{name}+"${name}"}}'


def _pieces(run: str, outermost: str = "") -> Iterator[str | _Slot]:
    """The script's text and its placeholders. One that is escaped or in a comment is only text."""
    contexts = [outermost]
    here_documents: list[re.Match[str]] = []
    position, previous = 0, "\n"
    while position < len(run):
        context = contexts[-1]
        match = {"'": _LITERAL_TOKEN, "$'": _ESCAPING_TOKEN}.get(context, _TOKEN).match(run, position)
        assert match is not None
        token, position = match[0], match.end()
        if match[1] is not None:
            previous = token
            yield _Slot(match[1], context, run.startswith(("<", ">"), position))
            continue
        is_code = context in ("", "(", "$(", "`")
        is_quoted = next(outer for outer in reversed(contexts) if outer != "${") in ('"', "<<")
        if token == _CLOSERS.get(context):
            contexts.pop()
        elif context in ("'", "$'"):
            pass
        elif (
            token in ("$(", "${", "`")
            or (token == '"' and context != "<<")
            or (token in ("'", "$'") and not is_quoted)
            or (token == "(" and is_code)
        ):
            contexts.append(token)
        elif is_code and token == "#" and previous in (" ", "\t", "\n", ";", "&", "|", "("):
            token += run[position:].partition("\n")[0]
            position = match.start() + len(token)
        elif is_code and match["end"] and _last_line(match, run, position):
            here_documents.append(match)
            token = f"<<{match['dash']}{match['end']}"  # unquoted, or no variable could reach its text
        yield token
        previous = token
        while is_code and token == "\n" and here_documents:
            opening = here_documents.pop(0)
            if last := _last_line(opening, run, position):
                yield from _here_text(run[position : last.start()], is_literal=bool(opening["quote"]))
                yield last[0]
                position = last.end()


def _last_line(opening: re.Match[str], run: str, position: int) -> re.Match[str] | None:
    indent = r"\t*" if opening["dash"] else ""
    return re.compile(rf"^{indent}{re.escape(opening['end'])}$\n?", re.M).search(run, position)


def _here_text(text: str, is_literal: bool) -> Iterator[str | _Slot]:
    if is_literal:
        special = re.compile(_PLACEHOLDER.pattern + r"|[\\$`]")
        text = special.sub(lambda match: match[0] if match[1] else "\\" + match[0], text)
    return _pieces(text, "<<")
