"""Keeping a job's secrets out of everything that is stored or shown."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

from ranklaunch.errors import InputError
from ranklaunch.spec import secret_names
from ranklaunch.spec.model import JobSpec
from ranklaunch.spec.secret_names import looks_secret as looks_secret

# A shorter value would be found in unrelated text, so it is hidden only in its own entry.
MIN_SEARCHED_LENGTH = 6
_LIKELY_IN_ANY_LOG = re.compile(r"[A-Za-z]{0,11}|\d{0,11}")
# Elsewhere a marker would fail the checks when the run is resumed: a password may well be "mindspore".
_FREE_TEXT_FIELDS = ("run", "setup", "params", "notify")
_SHORT_ENTRY = re.compile(
    r"""(?P<start>\b(?P<key>\w{1,100})["']?: +["']?)(?P<value>[^\s"',}]{1,5})(?![^\s"',}])"""
)
_MARKER = re.compile(r"<secret ([^<>]+)>")


class Secrets:
    def __init__(self, named: Mapping[str, str], in_any_form: bool = True) -> None:
        """A stored spec must get its exact text back, so there `in_any_form` is off."""
        self._named, self._in_any_form = dict(named), in_any_form
        self.markers: dict[str, str] = {}  # by the text that they replace, the longest first
        self._add(named)

    @classmethod
    def of(cls, spec: JobSpec) -> Secrets:
        return cls(secrets_of(spec))

    def add_from(self, environment: Mapping[str, str]) -> None:
        """Those that the spec does not spell out: a node's own, what `setup` exports, a .env file's."""
        found = (entry for entry in environment.items() if secret_names.is_plainly_secret(*entry))
        self._add({name: value for name, value in found if not _LIKELY_IN_ANY_LOG.fullmatch(value)})

    def hide(self, data: Any) -> Any:
        """Text, or lists and dicts of it, with a marker in place of each secret."""
        return _map_text(data, self._hide_in_text) if self.markers else data

    def hide_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {
            name: f"<secret {name}>" if name in self._named else self._hide_in_text(value)
            for name, value in variables.items()
        }

    def hide_in_yaml(self, text: str) -> str:
        """A short secret too, where it follows a key that names one."""

        def hidden(entry: re.Match[str]) -> str:
            name = next((name for name, value in self._named.items() if value == entry["value"]), None)
            is_secret = name and secret_names.has_secret_word(secret_names.as_variable(entry["key"]))
            return f"{entry['start']}<secret {name}>" if is_secret else entry[0]

        return _SHORT_ENTRY.sub(hidden, self._hide_in_text(text))

    def _add(self, named: Mapping[str, str]) -> None:
        markers = dict(self.markers)
        for name, value in named.items():
            for form in _forms(value) if self._in_any_form else [value]:
                if len(form) >= MIN_SEARCHED_LENGTH:
                    markers.setdefault(form, f"<secret {name}>")
        self.markers = dict(sorted(markers.items(), key=lambda entry: -len(entry[0])))

    def _hide_in_text(self, text: str) -> str:
        if not self.markers:
            return text
        # In one pass, so that no secret is found inside another's marker.
        return re.sub("|".join(map(re.escape, self.markers)), lambda match: self.markers[match[0]], text)


def _forms(value: str) -> Iterator[str]:
    """As programs print it: plainly, in JSON, as a Python string, in a URL, or a piece at a time."""
    yield value
    if len(value) >= MIN_SEARCHED_LENGTH:
        yield from (json.dumps(value, ensure_ascii=only)[1:-1] for only in (True, False))
        yield from (repr(value)[1:-1], quote(value, safe="", errors="replace"))
    pieces = (*map(str.strip, value.splitlines()), *secret_names.passwords_in(value))
    yield from (piece for piece in pieces if not _LIKELY_IN_ANY_LOG.fullmatch(piece) and piece[:5] != "-----")


def secrets_of(spec: JobSpec) -> dict[str, str]:
    """By the names of their markers, which are also the variables that bring them back."""
    found = {name: value for name, value in spec.env.items() if looks_secret(name, value)}
    scripts = (
        " ".join(each) if isinstance(each, list) else each or ""
        for each in (spec.setup, spec.run, spec.notify)
    )
    spelt_out = (
        e for text in scripts for e in secret_names.in_script(text) if len(e[1]) >= MIN_SEARCHED_LENGTH
    )
    for name, value in (*secret_names.in_params(spec.params), *spelt_out):
        if value not in found.values():
            while name in found or name in spec.env:
                name += "_2"
            found[name] = value
    return found


def secrets_named_in(stored_text: str) -> set[str]:
    return set(_MARKER.findall(stored_text))


def without_secrets(spec: JobSpec) -> dict[str, Any]:
    found = secrets_of(spec)
    secrets = Secrets(found, in_any_form=False)
    data = spec.model_dump(exclude_none=True)
    whole = {value: f"<secret {name}>" for name, value in found.items() if name.startswith("PARAMS_")}
    hidden = {name: secrets.hide(data[name]) for name in _FREE_TEXT_FIELDS if name in data}
    hidden["params"] = _map_text(hidden["params"], lambda text: whole.get(text, text))  # the short ones
    return data | hidden | {"env": secrets.hide_variables(spec.env)}


def overrides_without_secrets(overrides: list[str], spec: JobSpec) -> list[str]:
    def hidden(override: str) -> str:
        field, _, value = override.partition("=")
        section, _, name = field.partition(".")
        if field == "env":
            return "env={...}"
        if section == "params" and secret_names.is_plainly_secret(
            name := secret_names.as_variable(field), value
        ):
            return f"{field}=<secret {name}>"
        return f"{field}=<secret {name}>" if section == "env" and looks_secret(name, value) else override

    shown: list[str] = Secrets.of(spec).hide([hidden(override) for override in overrides])
    return shown


def with_secrets_from(environment: Mapping[str, str], stored: JobSpec) -> JobSpec:
    given_again = {name: value for name, value in secrets_of(stored).items() if not _MARKER.search(value)}

    def fill(match: re.Match[str]) -> str:
        name = match[1]
        if name in stored.env and stored.env[name] != match[0]:
            return stored.env[name]  # given again with --set
        is_ours = name.startswith("PARAMS_") or (name.isupper() and secret_names.has_secret_word(name))
        if name not in stored.env and not is_ours:
            return match[0]  # the user's own text
        if name not in environment and name not in given_again:
            raise InputError(f"the secret {name} is not stored with the run. Export {name} and resume again.")
        return given_again.get(name) or environment[name]

    return JobSpec.model_validate(_map_text(stored.model_dump(), lambda text: _MARKER.sub(fill, text)))


def _map_text(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, str):
        return change(data)
    if isinstance(data, dict):
        return {key: _map_text(value, change) for key, value in data.items()}
    if isinstance(data, (list, tuple)):
        return [_map_text(item, change) for item in data]
    return data
