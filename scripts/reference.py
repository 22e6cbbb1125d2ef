"""Rewrites what stands between `<!-- generated: NAME -->` and `<!-- end -->` in docs/reference."""

import inspect
import json
import re
import typing
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import click
from pydantic.fields import FieldInfo

import ranklaunch_worker
from ranklaunch import api
from ranklaunch.cli.main import launch
from ranklaunch.spec.model import JobSpec, fields_of, section_of
from ranklaunch.spec.values import SECONDS_IN
from ranklaunch.store.status import Status

FOLDER = Path(__file__).parent.parent / "docs" / "reference"
_PART = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.S)


def current_text(page: Path) -> str:
    return _PART.sub(lambda m: f"{m[1]}\n{_PARTS[m[2]]()}\n\n{m[3]}", page.read_text("utf-8"))


def _table(titles: list[str], rows: Iterable[list[str]]) -> str:
    lines = (" | ".join(row) for row in (titles, ["---"] * len(titles), *rows))
    return "\n".join(f"| {line} |".replace("|  |", "| |") for line in lines)


def _spec_fields() -> str:
    def row(path: tuple[str, ...], field: FieldInfo) -> list[str]:
        name = f"`{'.'.join(path)}`"
        return [
            *([f"**{name}**", ""] if section_of(field) else [name, _default(field)]),
            str(field.description),
        ]

    fields = list(fields_of(JobSpec))
    sections = {path[0] for path, field in fields if section_of(field)}
    fields.sort(key=lambda entry: entry[0][0] in sections)
    return _table(["Field", "Default", "Meaning"], (row(*entry) for entry in fields))


def _default(field: FieldInfo) -> str:
    value = field.default
    if isinstance(field.json_schema_extra, dict):
        return str(field.json_schema_extra["defaultText"])
    if field.is_required():
        return "required"
    if isinstance(value, float):  # only durations have such a default
        unit = next(unit for unit in "hms" if value % SECONDS_IN[unit] == 0 or unit == "s")
        return f"`{value / SECONDS_IN[unit]:g}{unit}`"
    return "" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _commands(name: str, command: click.Command) -> Iterator[str]:
    context = click.Context(command, info_name=name, terminal_width=100, help_option_names=[])
    if isinstance(command, click.Group):
        for inner in command.list_commands(context):
            yield from _commands(f"{name} {inner}", command.get_command(context, inner) or command)
    else:
        yield f"### {name}\n\n```text\n{command.get_help(context)}\n```"


def _status_keys() -> str:
    hints = typing.get_type_hints(Status, include_extras=True)
    return _table(["Key", "Value"], ([f"`{key}`", hint.__metadata__[0]] for key, hint in hints.items()))


def _calls(prefix: str, owner: object, names: Iterable[str]) -> str:
    def row(name: str) -> list[str]:
        thing, shown = getattr(owner, name), prefix + name
        if callable(thing):
            given = inspect.signature(thing).parameters.values()
            bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
            shown += str(inspect.Signature(bare))
        return [f"`{shown}`", " ".join((inspect.getdoc(thing) or "").split())]

    return _table(["Name", "Meaning"], map(row, names))


def _members(prefix: str, kind: type) -> str:
    return _calls(prefix, kind, (name for name in vars(kind) if not name.startswith("_")))


_PARTS: dict[str, Callable[[], str]] = {
    "fields": _spec_fields,
    "commands": lambda: "\n\n".join(_commands("launch", launch)),
    "status": _status_keys,
    "functions": lambda: _calls("", api, filter(str.islower, api.__all__)),
    "spec": lambda: _members("Spec.", api.Spec),
    "run": lambda: _members("Run.", api.Run),
    "worker": lambda: _calls("job.", ranklaunch_worker, ranklaunch_worker.__all__),
}

if __name__ == "__main__":
    for file in FOLDER.glob("*.md"):
        file.write_text(current_text(file), "utf-8")
