"""YAML text and `--set` overrides as plain data that remembers where each value came from."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import yaml

from ranklaunch.errors import InputError
from ranklaunch.spec.limits import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES

FieldPath = tuple[str | int, ...]

_TEXT_FIELDS = {"name", "workdir", "recipe", "run", "setup", "python", "env", "outputs", "metrics"}
_TEXT_FIELDS |= {"inputs", "storage", "slurm", "kubernetes", "notify", "after"}
_NEVER_LISTS = {"name", "workdir", "recipe", "setup", "python"}
_STANDARD_TAG = "tag:yaml.org,2002:"
_LOOKALIKES = {
    "\u00a0": "a no-break space",
    "\u3000": "a full-width space",
    "\uff1a": "a full-width colon",
    "\uff0c": "a full-width comma",
}
_NULLS = ("", "~", "null", "Null", "NULL")
_FLOAT = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?|[-+]?\.(inf|nan)", re.I | re.A)
_INT = re.compile(r"[-+]?\d+(_\d+)*", re.A)
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_MANY = f"the spec has more than {MAX_VALUES:,} values"
_TOO_DEEP = f"the spec is nested more than {MAX_DEPTH} levels deep"
_KEEP_DATA_OUT = "Keep data in a file of its own."

_Entry = tuple[yaml.Node, yaml.Node]


class _PastLimit(yaml.MarkedYAMLError):
    pass


class _Loader(yaml.SafeLoader):
    _values = _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Stops at the limits, since parsing all of a file that is past them takes long."""
        self._values += index is not None or not isinstance(parent, yaml.MappingNode)  # a key is no value
        if self._values > MAX_VALUES or self._depth > MAX_DEPTH:
            problem = _TOO_DEEP if self._depth > MAX_DEPTH else _TOO_MANY
            raise _PastLimit(problem=problem, problem_mark=self.peek_event().start_mark)  # type: ignore[no-untyped-call]
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def scan_flow_scalar(self, style: Any) -> Any:
        try:
            return super().scan_flow_scalar(style)
        except (ValueError, OverflowError):  # as for \UFFFFFFFF
            problem, mark = "found an escape that is no character", self.get_mark()
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark) from None

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        """Types depend on the field, so a node has a tag only if the text gives it one."""
        return ""


class Document:
    def __init__(self, text: str, source: str, overrides: Sequence[str] = ()) -> None:
        self._source = source
        self._places: dict[FieldPath, str] = {(): f"{source}:1"}
        self._overridden: dict[yaml.Node, str] = {}
        self._typed: dict[yaml.Node, str] = {}  # what followed the = of each override
        self._values = self._characters = 0
        # Nobody sees a blank at a line's end, but after a backslash it would split a command in two.
        root = self._parse("\n".join(line.rstrip(" \t") for line in text.split("\n")))
        for override in overrides:
            self._override(root, override)
        self._params_are_text = any(
            key.value == "run" and not _is_null(node) for key, node in self._entries(root, (), None)
        )
        self.data: dict[str, Any] = self._value(root, (), None)

    def place(self, path: FieldPath) -> str:
        """The file and line of a field, or of the nearest section that exists."""
        while path not in self._places:
            path = path[:-1]
        return self._places[path]

    def _parse(self, text: str) -> yaml.MappingNode:
        try:
            root = yaml.compose(text, Loader=_Loader)
        except _PastLimit as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise InputError(f"{self._source}:{line}: {error.problem}. {_KEEP_DATA_OUT}") from None
        except yaml.MarkedYAMLError as error:
            raise InputError(f"{self._source}:{_syntax_problem(error, text)}") from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            problem = f"it holds the control character {error.character:#04x}"
            raise InputError(f"{self._source}:{line}: not valid YAML ({problem}). Remove it.") from None
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{self._source}:1: expected fields such as 'run: python train.py'.")
        return root

    def _override(self, root: yaml.MappingNode, override: str) -> None:
        dotted, equals, text = override.partition("=")
        names = dotted.split(".")
        if not equals or not all(names):
            raise InputError(f"--set {dotted}: expected FIELD=VALUE, as in --set params.lr=0.01")
        if len(names) > MAX_DEPTH:
            raise InputError(f"--set {dotted}: {_TOO_DEEP}. {_KEEP_DATA_OUT}")
        section = root
        for depth, name in enumerate(names, 1):
            section.value = self._entries(section, tuple(names[: depth - 1]), None)
            entry = next((entry for entry in section.value if entry[0].value == name), None)
            key = entry[0] if entry else yaml.ScalarNode("", name)
            node: yaml.Node
            if depth == len(names):
                key = yaml.ScalarNode("", name)
                node = _override_node(names, text)
                self._typed[node] = text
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
        self._check_limits(path, len(path))
        if node in self._typed and self._is_argument(path):
            node = yaml.ScalarNode("", self._typed[node])
        if node.tag and node.tag.removeprefix(_STANDARD_TAG) not in ("str", "int", "float", "bool", "null"):
            remedy = "Quote text that starts with '!'."
            raise InputError(f"{self.place(path)}: {dotted_name(path)}: YAML tags are not read. {remedy}")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, override)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._places[(*path, index)] = override or self._line(item)
            return [self._value(item, (*path, index), override) for index, item in enumerate(node.value)]
        self._check_text(node.value, path)
        return self._scalar(node, path)

    def _mapping(self, node: yaml.MappingNode, path: FieldPath, override: str | None) -> dict[str, Any]:
        fields = {}
        for key, value in self._entries(node, path, override):
            from_override = self._overridden.get(key, override)
            self._places[(*path, key.value)] = from_override or self._line(key)
            self._check_text(key.value, (*path, key.value))
            fields[key.value] = self._value(value, (*path, key.value), from_override)
        return fields

    def _entries(
        self, node: yaml.MappingNode, path: FieldPath, override: str | None, depth: int = 0
    ) -> list[_Entry]:
        """A section's keys and values, with those that `<<` merges in."""
        merged: dict[str, _Entry] = {}
        own: dict[str, _Entry] = {}
        for key, value in node.value:
            self._values += depth > 0  # merging is work too, even where it adds nothing
            self._check_limits(path, depth)
            place = self._overridden.get(key, override) or self._line(key)
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{place}: a field's name must be a word. Quote text that holds braces.")
            if key.value == "<<":
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    self._values += 1
                    self._check_limits(path, depth)
                    if not isinstance(base, yaml.MappingNode):
                        raise InputError(f"{place}: '<<' needs fields to merge, as in '<<: *common'.")
                    for entry in self._entries(base, path, override, depth + 1):
                        merged.setdefault(entry[0].value, entry)
            elif key.value in own:
                field, first = dotted_name((*path, key.value)), override or self._line(own[key.value][0])
                raise InputError(f"{place}: {field}: duplicate key (first at {first}). Remove one.")
            else:
                own[key.value] = key, value
        return list((merged | own).values())

    def _check_limits(self, path: FieldPath, depth: int) -> None:
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            problem = _TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY
            raise InputError(f"{self.place(path)}: {problem}. Check its aliases.")

    def _check_text(self, text: str, path: FieldPath) -> None:
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            problem = f"the spec has more than {MAX_CHARACTERS:,} characters, with its aliases written out"
            raise InputError(f"{self.place(path)}: {problem}. {_KEEP_DATA_OUT}")
        if "\0" in text:
            raise InputError(f"{self.place(path)}: {dotted_name(path)} holds a NUL character. Remove it.")
        if _SURROGATE.search(text):
            remedy = "Type the characters themselves, in UTF-8."
            raise InputError(f"{self.place(path)}: {dotted_name(path)} is not valid Unicode. {remedy}")

    def _is_argument(self, path: FieldPath) -> bool:
        """Whether the value goes to the user's program as text."""
        sections = ("env", "run", "params") if self._params_are_text else ("env", "run")
        return len(path) == 2 and path[0] in sections

    def _scalar(self, node: yaml.Node, path: FieldPath) -> Any:
        text: str = node.value
        if not _is_plain(node) or self._is_argument(path):
            return text
        if text in _NULLS:
            return None
        if path[0] in _TEXT_FIELDS or (path[0], path[-1]) == ("retry", "match"):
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


def lookalike_remedy(text: str) -> str | None:
    """For characters that web pages and input methods put in place of YAML's own."""
    name = next((name for character, name in _LOOKALIKES.items() if character in text), None)
    return name and f"It holds {name}: type a plain one."


def _syntax_problem(error: yaml.MarkedYAMLError, text: str) -> str:
    marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark] or [0]
    lines, line = text.split("\n"), marks[0]
    context = error.context
    if context and marks[-1] != line:
        context += f" that starts on line {marks[-1] + 1}"
    problem = ": ".join(filter(None, [context, error.problem]))
    remedy = "Check the indentation, brackets and quotes; text that holds ': ' or braces needs quotes."
    if "\\t" in problem:
        remedy = "YAML allows no tabs here: use spaces."
    elif "'`'" in problem:
        remedy = "Remove Markdown's ``` lines, and quote text that starts with `."
    elif "escape" in problem:
        remedy = "Put text that holds backslashes in single quotes."
    elif "alias" in problem:
        remedy = "Quote text that starts with *."
    else:
        # The parser often stumbles only on the line after the culprit.
        for suspect in (line, marks[-1], max(0, line - 1)):
            if suspect < len(lines) and (found := lookalike_remedy(lines[suspect].partition("#")[0])):
                line, remedy = suspect, found
                break
    return f"{line + 1}: not valid YAML ({problem}). {remedy}"


def _is_plain(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None and node.tag != f"{_STANDARD_TAG}str"


def _is_null(node: yaml.Node) -> bool:
    return _is_plain(node) and node.value in _NULLS


def _override_node(names: list[str], text: str) -> yaml.Node:
    """The shell has already unquoted the text, so only a whole list, section or quotation is read as YAML."""
    forms: tuple[str, ...] = ("[]", "{}", '""', "''")
    if names == ["run"]:
        forms = ("[]",)  # quotes and braces are the shell's
    elif names[0] in _NEVER_LISTS:
        forms = () if names == ["setup"] else ('""', "''")
    if text[:1] + text.rstrip()[-1:] in forms:
        try:
            return yaml.compose(text, Loader=_Loader) or yaml.ScalarNode("", text)
        except _PastLimit as error:
            raise InputError(f"--set {'.'.join(names)}: {error.problem}. {_KEEP_DATA_OUT}") from None
        except yaml.YAMLError:
            pass
    return yaml.ScalarNode("", text)
