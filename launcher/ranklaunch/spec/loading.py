"""From a file and overrides to a checked spec whose paths are absolute."""

from __future__ import annotations

import difflib
import os
import re
import reprlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

import yaml
from pydantic import ValidationError

from ranklaunch.errors import InputError
from ranklaunch.spec import rules
from ranklaunch.spec.document import Document, FieldPath, dotted_name, lookalike_remedy
from ranklaunch.spec.limits import MAX_SPEC_BYTES
from ranklaunch.spec.model import JobSpec, fields_of
from ranklaunch.text import read_text


def load_spec(path: Path, overrides: Sequence[str] = (), text: str | None = None) -> JobSpec:
    """`text` stands in for what the file holds."""
    document = Document(read_text(path, MAX_SPEC_BYTES) if text is None else text, str(path), overrides)
    if document.data.get("name") is None:
        document.data["name"] = path.stem
    try:
        spec = JobSpec.model_validate(document.data)
    except ValidationError as error:
        raise _refusal(document, (_explain(each, document) for each in error.errors())) from None
    spec = _with_absolute_paths(spec, path.absolute().parent)
    if problems := list(rules.problems(spec)):
        raise _refusal(document, problems)
    return spec


def load_built(path: Path, overrides: Sequence[str], text: str) -> JobSpec:
    """For a text that the user never saw, so that errors name none of its lines."""
    try:
        return load_spec(path, overrides, text)
    except InputError as error:
        raise InputError(re.sub(rf"(?m)^{re.escape(str(path))}:\d+: ", "", str(error))) from None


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


def moved_to(folder: Path, stored: str) -> str:
    """A stored spec for a copy of its workdir. Paths into the old one follow where the copy has them."""
    data = yaml.safe_load(stored)

    def moved(path: str) -> str:
        if not Path(path).is_relative_to(data["workdir"]):
            return path
        copy = folder / Path(path).relative_to(data["workdir"])
        return str(copy) if copy.exists() else path

    data["inputs"] = {name: moved(place) for name, place in data.get("inputs", {}).items()}
    data["ascend"] |= {name: moved(data["ascend"][name]) for name in ("hccn_conf", "rank_table")}
    if "python" in data:
        data["python"] = moved(data["python"])
    return spec_as_yaml(data | {"workdir": str(folder)})


def _refusal(document: Document, problems: Iterable[tuple[FieldPath, str]]) -> InputError:
    return InputError(
        "\n".join(f"{document.place(path)}: {dotted_name(path)}: {text}" for path, text in problems)
    )


def _explain(error: Any, document: Document) -> tuple[FieldPath, str]:
    path: FieldPath = error["loc"]
    if error["type"] == "extra_forbidden":
        return path, _unknown_field(path, document.data.get("params"))
    if error["type"] == "missing":
        return path, "is missing. Add it."
    if error["type"] == "value_error":
        return path, f"{error['ctx']['error']}."
    if error["type"] in ("model_type", "dict_type"):
        return path, "expected fields, as in {name: value}."
    if path[0] == "env":  # without the value, which may be a secret
        return path, "should be text. Put it in quotes."
    if error["type"] in ("too_short", "string_too_short"):
        return path, "is empty. Fill it in, or remove it."
    value = error["input"]
    if error["type"] == "too_long":
        return path, f"has {len(value):,} entries. Use at most {error['ctx']['max_length']:,}."
    expected = (
        error["msg"].replace("Input should", "should").replace("a valid", "a").replace("a int", "an int")
    )
    remedy = ""
    if error["type"] == "list_type":
        remedy = " Write it in square brackets."
    elif error["type"] in ("int_type", "float_type") and isinstance(value, str) and _is_number(value):
        remedy = " Remove the quotes."
    elif isinstance(value, str) and not value.isascii() and normalize("NFKC", value).isascii():
        remedy = " It holds full-width or other look-alike characters: type plain ones."
    return path, f"{expected}, not {reprlib.repr(value)}.{remedy}"


def _is_number(text: str) -> bool:
    return text.isascii() and text.replace(".", "", 1).isdecimal()


def _unknown_field(path: FieldPath, params: object) -> str:
    if remedy := lookalike_remedy(str(path[-1])):
        return f"unknown field. {remedy}"
    if ":" in str(path[-1]) or "=" in str(path[-1]):
        return "unknown field. Write name: value, with a space after the colon."
    path = tuple(part for part in path[:-1] if isinstance(part, str)) + path[-1:]  # without a list's index
    known = [other for other, _ in fields_of(JobSpec)]
    beside = [str(other[-1]) for other in known if other[:-1] == path[:-1]]
    name = str(path[-1]).lower()
    elsewhere = [dotted_name(other) for other in known if other[-1] == name and other[:-1] != path[:-1]]
    if isinstance(params, dict) and path[-1] in params:
        elsewhere.append(f"params.{path[-1]}")
    if near := elsewhere or difflib.get_close_matches(name, beside, n=1):
        return f"unknown field. Did you mean {near[0]}?"
    return f"unknown field. The fields here are {', '.join(beside)}."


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

    def placed(place: str) -> str:
        if place.startswith("file://"):
            return f"file://{absolute(place.removeprefix('file://'))}"
        return place if "://" in place else absolute(place)

    changes["inputs"] = {name: placed(place) for name, place in spec.inputs.items()}
    changes["storage"] = spec.storage and placed(spec.storage)
    if spec.python and "/" in spec.python:
        changes["python"] = absolute(spec.python)
    return spec.model_copy(update=changes)
