"""Telling a secret from a setting, by its name and its looks."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|AUTHORIZATION|(API|ACCESS|SECRET|PRIVATE)KEY)"
    r"\d*(_|$)",
    re.I,
)
_SECRET_WORD = re.compile(r"((^|_)(KEY|PASS|AUTH|AK|SK)|_PWD)\d*(_|$)", re.I)
_NAMES_A_SETTING = re.compile(r"_(PATH|FILE|DIR|SOCK|MODE|TYPE|LENGTH|LIMIT)$", re.I)
_SWITCHES = ("", "0", "1", "true", "false", "yes", "no", "on", "off")
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")

_PLAINLY_SECRET = re.compile(
    r"(SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|AUTHORIZATION|(API|ACCESS|SECRET|PRIVATE|WANDB)_?KEY(_ID)?"
    r"|(^|_)[AS]K|(^|^PARAMS_|HF_|HUB_|GH_|GIT_|API_?|AUTH_?|ACCESS_?|SESSION_)TOKEN)(_?\d+)?$",
    re.I,
)
_OFTEN_SECRET = re.compile(r"(TOKEN|_PASS|_PWD)(_?\d+)?$", re.I)  # or a tokenizer's word
_NO_WORD = re.compile(r"(?=.*\d)(?=.*[a-z]).{6}|.{16}", re.I)
_RANDOM = re.compile(r"(?<![a-z\d])(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{20}|[\da-f]{8}(-[\da-f]{4}){3}-", re.I)
# A mark, a path, no value, or a file's name.
_NO_SECRET_VALUE = re.compile(
    r"[<\[]|(~|\.\.?|/[\w.-]+)/|(none|null|auto)$|[\w./-]+\.(json|txt|ya?ml|pem|csv)$", re.I
)
_ASSIGNED = re.compile(r"(?<![\w-])(?:--(?P<flag>[\w-]{1,100})(?:=| +)|(?P<name>\w{1,100})(?: ?= ?|:[-=]))")
# Where only its place tells: a header, `wandb login`, and a URL's user without a password.
_BY_PLACE = re.compile(r"(?:\bBearer +|\blogin +|://(?=[\w.-]+@))([\w.~+/=-]{20,})")
_PLAIN = r"""[^\s'"$`;&|<>(){}\\]"""  # a character that means nothing to a shell
_LITERAL = re.compile(rf"""'([^']+)'|"([^"$`]+)"|((?!-){_PLAIN}{{1,4096}})(?![^\s;&|)}}"'])""")
_ENTRY = re.compile(r"""(?<![\w-])([\w-]{1,100})["']?\]?[ \t]*[:=][ \t]*["']?([^\s"',;(){}]{1,4096})""")
_EXPRESSION = re.compile(r"[A-Za-z_][\w.\[\]]*")


def looks_secret(name: str, value: str) -> bool:
    """For an `env` entry."""
    return bool(
        (has_secret_word(name) and value.lower() not in _SWITCHES) or _URL_WITH_PASSWORD.search(value)
    )


def has_secret_word(name: str) -> bool:
    return bool(
        (_SECRET_NAME.search(name) or _SECRET_WORD.search(name)) and not _NAMES_A_SETTING.search(name)
    )


def is_plainly_secret(name: str, value: str) -> bool:
    """Stricter, for places where `sort_key` and `pad_token` are likelier than secrets."""
    if not looks_secret(name, value) or "${" in value or _NO_SECRET_VALUE.match(value):
        return False
    is_named_so = _PLAINLY_SECRET.search(name) or (_OFTEN_SECRET.search(name) and _NO_WORD.match(value))
    return bool(is_named_so or _RANDOM.search(value) or _URL_WITH_PASSWORD.search(value))


def in_params(params: Any, path: str = "PARAMS") -> Iterator[tuple[str, str]]:
    """Each with a name that a variable can have."""
    if isinstance(params, dict):
        for key, value in params.items():
            yield from in_params(value, f"{path}_{as_variable(str(key))}")
    elif isinstance(params, list):
        for value in params:
            yield from in_params(value, path)
    elif isinstance(params, str) and is_plainly_secret(path, params):
        yield path, params


def in_script(text: str) -> Iterator[tuple[str, str]]:
    """Those that are spelt out: after `NAME=` or `--name`, or in a URL. It serves for a .env file too."""
    for match in _ASSIGNED.finditer(text):
        name = as_variable(match["flag"] or match["name"])
        if has_secret_word(name) and (literal := _LITERAL.match(text, match.end())):
            value = "".join(literal.groups(""))
            yield from [(name, value)] if is_plainly_secret(name, value) else ()
    yield from (("LOGIN_TOKEN", word) for word in _BY_PLACE.findall(text) if _RANDOM.search(word))
    yield from (("URL_PASSWORD", word) for word in passwords_in(text) if not re.search("[$`<]", word))


def in_file(text: str, is_python: bool) -> Iterator[tuple[str, str]]:
    """Also those of YAML, JSON and Python. There, a bare name is a variable and no secret."""
    entries = ((as_variable(name), value) for name, value in _ENTRY.findall(text))
    for name, value in (*in_script(text), *(entry for entry in entries if is_plainly_secret(*entry))):
        is_code = is_python and _EXPRESSION.fullmatch(value) and not _RANDOM.search(value)
        if not is_code or f'"{value}"' in text or f"'{value}'" in text:
            yield name, value


def passwords_in(text: str) -> list[str]:
    return _URL_WITH_PASSWORD.findall(text)


def as_variable(name: str) -> str:
    return re.sub(r"[^A-Z0-9]", "_", name.upper())
