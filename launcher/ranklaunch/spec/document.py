"""YAML text and `--set` overrides as plain data that remembers where each value came from."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import yaml

from ranklaunch.errors import InputError

FieldPath = tuple[str | int, ...]

MAX_VALUES = 100_000  # aliases can make a small file stand for a huge one
MAX_DEPTH = 32
_TEXT_FIELDS = {"name", "workdir", "recipe", "run", "setup", "python", "env", "outputs", "metrics"}
_NULLS = ("", "~", "null", "Null", "NULL")
_FLOAT = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?|[-+]?\.(inf|nan)", re.I | re.A)
_INT = re.compile(r"[-+]?\d+(_\d+)*", re.A)


class Document:
    def __init__(self, text: str, source: str, overrides: Sequence[str] = ()) -> None:
        self._source = source
        self._places: dict[FieldPath, str] = {(): f"{source}:1"}
        self._overridden: dict[yaml.Node, str] = {}
        self._values = 0
        root = self._parse(text)
        for override in overrides:
            self._override(root, override)
        self._params_are_text = any(key.value == "run" and not _is_null(node) for key, node in root.value)
        self.data: dict[str, Any] = self._value(root, (), None)

    def place(self, path: FieldPath) -> str:
        """The file and line of a field, or of the nearest section that exists."""
        while path not in self._places:
            path = path[:-1]
        return self._places[path]

    def _parse(self, text: str) -> yaml.MappingNode:
        try:
            root = yaml.compose(text, Loader=yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            line = mark.line + 1 if mark else 1
            problem = ": ".join(filter(None, [error.context, error.problem]))
            remedy = "Check the indentation, brackets and quotes; text that holds ': ' needs quotes."
            if "\\t" in problem:
                remedy = "YAML allows no tabs here: use spaces."
            raise InputError(f"{self._source}:{line}: not valid YAML ({problem}). {remedy}") from None
        except (yaml.YAMLError, RecursionError) as error:
            problem = str(error).splitlines()[0]
            raise InputError(f"{self._source}:1: not valid YAML ({problem}). Is this a job spec?") from None
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{self._source}:1: expected fields such as 'run: python train.py'.")
        return root

    def _override(self, root: yaml.MappingNode, override: str) -> None:
        dotted, equals, text = override.partition("=")
        names = dotted.split(".")
        if not equals or not all(names):
            raise InputError(f"--set {dotted}: expected FIELD=VALUE, as in --set params.lr=0.01")
        section = root
        for depth, name in enumerate(names, 1):
            entry = next((entry for entry in section.value if entry[0].value == name), None)
            key = entry[0] if entry else yaml.ScalarNode("", name)
            node: yaml.Node
            if depth == len(names):
                key = yaml.ScalarNode("", name)
                node = _override_node(names, text)
            elif entry is None or _is_null(entry[1]):
                node = yaml.MappingNode("", [])
            elif isinstance(entry[1], yaml.MappingNode):
                node = yaml.MappingNode("", list(entry[1].value))  # a copy: an alias may share it
            else:
                raise InputError(f"--set {dotted}: {name} has no fields. Set {name} as a whole.")
            if key.start_mark is None:
                self._overridden[key] = f"--set {dotted}"
            section.value = [other for other in section.value if other is not entry] + [(key, node)]
            if isinstance(node, yaml.MappingNode):
                section = node

    def _value(self, node: yaml.Node, path: FieldPath, override: str | None) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or len(path) > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise InputError(f"{self.place(path)}: the spec has more than {limits}. Check its aliases.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, override)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._places[(*path, index)] = override or self._line(item)
            return [self._value(item, (*path, index), override) for index, item in enumerate(node.value)]
        if "\0" in node.value:
            raise InputError(f"{self.place(path)}: {dotted_name(path)} holds a NUL character. Remove it.")
        return self._scalar(node, path)

    def _mapping(self, node: yaml.MappingNode, path: FieldPath, override: str | None) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            from_override = self._overridden.get(key, override)
            place = from_override or self._line(key)
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{place}: a field's name must be a word. Quote text that holds braces.")
            field = (*path, key.value)
            if key.value == "<<":
                bases = self._value(value, field, from_override)
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, dict):
                        raise InputError(f"{place}: '<<' needs fields to merge, as in '<<: *common'.")
                    merged = base | merged
            elif key.value in own:
                first = self._places[field]
                raise InputError(
                    f"{place}: {dotted_name(field)}: duplicate key (first at {first}). Remove one."
                )
            else:
                self._places[field] = place
                own[key.value] = self._value(value, field, from_override)
        # An empty field means its default, except among parameters, where the recipe decides.
        return {
            name: value for name, value in (merged | own).items() if value is not None or path == ("params",)
        }

    def _scalar(self, node: yaml.Node, path: FieldPath) -> Any:
        text: str = node.value
        is_argument = self._params_are_text and path[0] == "params" and len(path) == 2
        if not _is_plain(node) or is_argument or (path[0] in ("env", "run") and len(path) > 1):
            return text
        if text in _NULLS:
            return None
        if path[0] in _TEXT_FIELDS:
            return text
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        if _INT.fullmatch(text) and len(text) < 100:
            return int(text)
        if _FLOAT.fullmatch(text):
            return float(text.replace(".", "") if text[-1].isalpha() else text)
        return text

    def _line(self, node: yaml.Node) -> str:
        return f"{self._source}:{node.start_mark.line + 1}"


def dotted_name(path: FieldPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")


def _is_plain(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None


def _is_null(node: yaml.Node) -> bool:
    return _is_plain(node) and node.value in _NULLS


def _override_node(names: list[str], text: str) -> yaml.Node:
    """The shell has already unquoted the text, so only a list or a section is read as YAML."""
    is_variable = names[0] == "env" and len(names) > 1
    if text.startswith(("[", "{")) and not is_variable:
        try:
            return yaml.compose(text, Loader=yaml.SafeLoader) or yaml.ScalarNode("", text)
        except (yaml.YAMLError, RecursionError):
            pass
    return yaml.ScalarNode("", text)
