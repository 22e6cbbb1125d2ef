"""Keeping the values of secret-looking `env` entries out of everything that is stored or shown."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from ranklaunch.errors import InputError
from ranklaunch.spec.model import JobSpec

# A shorter value would be found in unrelated text, so it is hidden only in its own entry.
MIN_SEARCHED_LENGTH = 6
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|AUTHORIZATION|(API|ACCESS|SECRET|PRIVATE)KEY)"
    r"\d*(_|$)",
    re.I,
)
_SECRET_WORD = re.compile(r"((^|_)(KEY|PASS|AUTH|AK|SK)|_PWD)\d*(_|$)", re.I)
_NAMES_A_SETTING = re.compile(r"_(PATH|FILE|DIR|SOCK|MODE|TYPE|LENGTH|LIMIT)$", re.I)
_SWITCHES = ("", "0", "1", "true", "false", "yes", "no", "on", "off")
# Elsewhere a marker would fail the checks when the run is resumed: a password may well be "mindspore".
_FREE_TEXT_FIELDS = ("run", "setup", "params")
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s@]+@")
_MARKER = re.compile(r"<secret ([^<>]+)>")


def looks_secret(name: str, value: str) -> bool:
    named_so = (_SECRET_NAME.search(name) or _SECRET_WORD.search(name)) and not _NAMES_A_SETTING.search(name)
    return bool((named_so and value.lower() not in _SWITCHES) or _URL_WITH_PASSWORD.search(value))


class Secrets:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._values = {name: value for name, value in env.items() if looks_secret(name, value)}
        longest_first = sorted(self._values.items(), key=lambda entry: -len(entry[1]))
        self.markers = {
            value: f"<secret {name}>" for name, value in longest_first if len(value) >= MIN_SEARCHED_LENGTH
        }

    def hide(self, data: Any) -> Any:
        """Text, or lists and dicts of it, with a marker in place of each secret."""
        return _map_text(data, self._hide_in_text) if self.markers else data

    def hide_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {
            name: f"<secret {name}>" if name in self._values else self._hide_in_text(value)
            for name, value in variables.items()
        }

    def _hide_in_text(self, text: str) -> str:
        if not self.markers:
            return text
        # In one pass, so that no secret is found inside another's marker.
        return re.sub("|".join(map(re.escape, self.markers)), lambda match: self.markers[match[0]], text)


def secrets_of(spec: JobSpec) -> dict[str, str]:
    return {name: value for name, value in spec.env.items() if looks_secret(name, value)}


def secrets_named_in(stored_text: str) -> set[str]:
    return set(_MARKER.findall(stored_text))


def without_secrets(spec: JobSpec) -> dict[str, Any]:
    secrets = Secrets(spec.env)
    data = spec.model_dump(exclude_none=True)
    hidden = {name: secrets.hide(data[name]) for name in _FREE_TEXT_FIELDS if name in data}
    return data | hidden | {"env": secrets.hide_variables(spec.env)}


def overrides_without_secrets(overrides: list[str], spec: JobSpec) -> list[str]:
    def hidden(override: str) -> str:
        field, _, value = override.partition("=")
        name = field.removeprefix("env.")
        if field == "env":
            return "env={...}"
        return f"{field}=<secret {name}>" if name != field and looks_secret(name, value) else override

    shown: list[str] = Secrets(spec.env).hide([hidden(override) for override in overrides])
    return shown


def with_secrets_from(environment: Mapping[str, str], stored: JobSpec) -> JobSpec:
    def fill(match: re.Match[str]) -> str:
        name = match[1]
        if name not in stored.env:
            return match[0]  # the user's own text
        if stored.env[name] != match[0]:
            return stored.env[name]  # given again with --set
        if name not in environment:
            raise InputError(f"the secret {name} is not stored with the run. Export {name} and resume again.")
        return environment[name]

    return JobSpec.model_validate(_map_text(stored.model_dump(), lambda text: _MARKER.sub(fill, text)))


def _map_text(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, str):
        return change(data)
    if isinstance(data, dict):
        return {key: _map_text(value, change) for key, value in data.items()}
    if isinstance(data, (list, tuple)):
        return [_map_text(item, change) for item in data]
    return data
