"""The kinds of value that a spec's fields take, each with its check."""

from __future__ import annotations

import contextlib
import math
import re
import reprlib
from pathlib import PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ranklaunch.spec.limits import MAX_RANKS

SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_AMOUNT = re.compile(r"(\d+(?:\.\d*)?|\.\d+) *(ms|s|m|h|d) *")


def seconds_in(value: object) -> float:
    text, seconds = str(value).strip().lower(), math.nan
    if 0 < len(text) < 100 and not _AMOUNT.sub("", text):
        seconds = sum(float(number) * SECONDS_IN[unit] for number, unit in _AMOUNT.findall(text))
    else:
        with contextlib.suppress(ValueError):
            seconds = float(text)
    if not 0 <= seconds < math.inf:
        raise ValueError(f"expected a duration such as 30s, 10m or 2h, not {reprlib.repr(value)}")
    return seconds


def _limit(value: object) -> float:
    if (seconds := seconds_in(value)) == 0:
        raise ValueError("must be longer than zero")
    return seconds


def _limit_or_auto(value: object) -> float | str:
    return "auto" if _word(value) == "auto" else _limit(value)


def _cadence(value: object) -> int | str:
    """A bare number counts steps, so a duration keeps its unit."""
    text = str(value).strip().lower()
    if text == "auto":
        return text
    if re.fullmatch(r"0*[1-9][0-9]{0,14}", text):
        return int(text)
    with contextlib.suppress(ValueError):
        if text.endswith(tuple(SECONDS_IN)) and (seconds := seconds_in(text)) >= 1:
            return f"{seconds:.3f}".rstrip("0").rstrip(".") + "s"
    raise ValueError(
        f"expected auto, a number of steps, or a duration from 1s such as 10m, not {reprlib.repr(value)}"
    )


def _word(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _switch(value: object) -> object:
    words: dict[object, bool] = {"yes": True, "on": True, "no": False, "off": False}
    return words.get(_word(value), value) if isinstance(value, str) else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _inside_working_folder(pattern: str) -> str:
    path = PurePosixPath(pattern)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise ValueError(f"{pattern!r} must name files inside the rank's working folder, as in 'ckpt/*.ckpt'")
    return pattern


def _absolute_or_inside(pattern: str) -> str:
    return pattern if pattern.startswith("/") and pattern.strip("/") else _inside_working_folder(pattern)


def _regular_expression(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        remedy = "Put a backslash before a sign that is meant as it stands"
        raise ValueError(f"not a regular expression: {error}. {remedy}") from None
    return pattern


def _metric_pattern(pattern: str) -> str:
    if not re.compile(_regular_expression(pattern)).groupindex:
        raise ValueError(r"needs a named group for each metric, as in 'acc=(?P<acc>\S+)'")
    return pattern


def _command(value: object) -> object:
    words = _listed(value)
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise ValueError("expected a shell command or a list of arguments; quote text that holds ': '")
    if not words or not words[0].strip():
        raise ValueError("is empty; give a command such as 'python train.py'")
    return value


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be one line, without control characters")
    return text


def _place(text: str) -> str:
    scheme, is_url, rest = text.partition("://")
    if is_url and (
        scheme.lower() not in ("s3", "obs", "file") or not rest.strip("/") or "@" in rest.split("/")[0]
    ):
        raise ValueError(
            "expected s3://BUCKET/PATH, obs://BUCKET/PATH, file://PATH or a path; keys go in variables"
        )
    return f"{scheme.lower()}://{rest}" if is_url else text


def _slurm_time(text: str) -> str:
    """Slurm's own forms stay, so a bare number is minutes. A duration with a unit becomes minutes."""
    if re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}|UNLIMITED|INFINITE", text, re.I | re.A):
        return text.upper()
    return str(math.ceil(_limit(text) / 60))


def _sbatch_option(text: str) -> str:
    name = text.partition("=")[0]
    if not re.fullmatch(r"--[a-z][a-z-]*", name):
        raise ValueError(f"{text!r} is not a long option of sbatch, as in --qos=high or --exclusive")
    if name in (
        "--nodes",
        "--ntasks",
        "--ntasks-per-node",
        "--array",
        "--wrap",
        "--signal",
        "--export",
        "--chdir",
    ):
        raise ValueError(f"{name} would break the batch script. Use resources, or slurm.warn_before")
    return text


Word = BeforeValidator(_word)
OneOrMany = BeforeValidator(_listed, json_schema_input_type=str | list[str])
Switch = Annotated[
    bool, BeforeValidator(_switch, json_schema_input_type=bool | Literal["yes", "no", "on", "off"])
]
Text = Annotated[str, Field(min_length=1)]
Line = Annotated[Text, AfterValidator(_one_line)]
Place = Annotated[Text, AfterValidator(_place)]
Count = Annotated[int, Field(ge=1, le=MAX_RANKS)]
Duration = Annotated[float, BeforeValidator(seconds_in, json_schema_input_type=str)]
Limit = Annotated[float, BeforeValidator(_limit, json_schema_input_type=str)]
LimitOrAuto = Annotated[
    float | Literal["auto"], BeforeValidator(_limit_or_auto, json_schema_input_type=Literal["auto"] | str)
]
Cadence = Annotated[int | str, BeforeValidator(_cadence)]
Glob = Annotated[str, AfterValidator(_inside_working_folder)]
GlobAnywhere = Annotated[str, AfterValidator(_absolute_or_inside)]
Pattern = Annotated[str, AfterValidator(_metric_pattern)]
Search = Annotated[Text, AfterValidator(_regular_expression)]
SbatchOption = Annotated[Line, AfterValidator(_sbatch_option)]
SlurmTime = Annotated[Line, AfterValidator(_slurm_time)]
Command = Annotated[str | list[str], BeforeValidator(_command)]
