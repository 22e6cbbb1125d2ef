"""From a file and overrides to a checked spec whose paths are absolute."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from ranklaunch.errors import InputError
from ranklaunch.spec import rules
from ranklaunch.spec.document import Document, FieldPath, dotted_name
from ranklaunch.spec.model import JobSpec
from ranklaunch.text import read_text


def load_spec(path: Path, overrides: Sequence[str] = ()) -> JobSpec:
    document = Document(read_text(path), str(path), overrides)
    document.data.setdefault("name", path.stem)
    try:
        spec = JobSpec.model_validate(document.data)
    except ValidationError as error:
        raise _refusal(document, map(_explain, error.errors())) from None
    spec = _with_absolute_paths(spec, path.absolute().parent)
    if problems := list(rules.problems(spec)):
        raise _refusal(document, problems)
    return spec


def spec_as_yaml(data: dict[str, Any]) -> str:
    """Text that `load_spec` reads back to the same values: every string is quoted."""

    class Quoting(yaml.SafeDumper):
        def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> Any:
            node = super().represent_mapping(tag, mapping, flow_style)
            for key, _ in node.value:
                key.style = None
            return node

    Quoting.add_representer(
        str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"')
    )
    return yaml.dump(data, Dumper=Quoting, sort_keys=False, allow_unicode=True, width=1000)


def _refusal(document: Document, problems: Iterable[tuple[FieldPath, str]]) -> InputError:
    return InputError(
        "\n".join(f"{document.place(path)}: {dotted_name(path)}: {text}" for path, text in problems)
    )


def _explain(error: Any) -> tuple[FieldPath, str]:
    path: FieldPath = error["loc"]
    if error["type"] == "extra_forbidden":
        return path, _unknown_field(path)
    if error["type"] == "missing":
        return path, "is missing. Add it."
    if error["type"] == "value_error":
        return path, f"{error['ctx']['error']}."
    if error["type"] in ("model_type", "dict_type"):
        return path, "expected fields, as in {name: value}."
    expected = (
        error["msg"].replace("Input should", "should").replace("a valid", "a").replace("a int", "an int")
    )
    return path, f"{expected}, not {error['input']!r}."


def _unknown_field(path: FieldPath) -> str:
    known = list(_field_paths(JobSpec))
    beside = [str(other[-1]) for other in known if other[:-1] == path[:-1]]
    name = str(path[-1]).lower()
    elsewhere = [dotted_name(other) for other in known if other[-1] == name and other[:-1] != path[:-1]]
    if near := elsewhere or difflib.get_close_matches(name, beside, n=1):
        return f"unknown field. Did you mean {near[0]}?"
    return f"unknown field. The fields here are {', '.join(beside)}."


def _field_paths(model: type[BaseModel]) -> Iterable[FieldPath]:
    for name, field in model.model_fields.items():
        yield (name,)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and not get_args(kind) and issubclass(kind, BaseModel):
                yield from ((name, *inner) for inner in _field_paths(kind))


def _with_absolute_paths(spec: JobSpec, base: Path) -> JobSpec:
    def absolute(path: str) -> str:
        # Links stay as they are: a virtual environment's Python is one.
        return os.path.abspath(base / os.path.expanduser(path))

    table = spec.ascend.rank_table
    ascend = {
        "hccn_conf": absolute(spec.ascend.hccn_conf),
        "rank_table": table.lower() if table.lower() in ("auto", "none") else absolute(table),
    }
    changes: dict[str, Any] = {
        "workdir": absolute(spec.workdir),
        "ascend": spec.ascend.model_copy(update=ascend),
    }
    if spec.python and "/" in spec.python:
        changes["python"] = absolute(spec.python)
    return spec.model_copy(update=changes)
