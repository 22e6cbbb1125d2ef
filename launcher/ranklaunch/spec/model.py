"""The fields of a job spec, with their types and defaults."""

from __future__ import annotations

import contextlib
import math
import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_RANKS = 65536
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_AMOUNT = re.compile(r"(\d+(?:\.\d*)?|\.\d+) *(ms|s|m|h|d) *")


def _seconds(value: object) -> float:
    text, seconds = str(value).strip().lower(), math.nan
    if text and not _AMOUNT.sub("", text):
        seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in _AMOUNT.findall(text))
    else:
        with contextlib.suppress(ValueError):
            seconds = float(text)
    if not 0 <= seconds < math.inf:
        raise ValueError(f"expected a duration such as 30s, 10m or 2h, not {value!r}")
    return seconds


def _limit(value: object) -> float:
    if (seconds := _seconds(value)) == 0:
        raise ValueError("must be longer than zero")
    return seconds


def _limit_or_auto(value: object) -> float | str:
    return "auto" if _word(value) == "auto" else _limit(value)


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


def _metric_pattern(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groupindex
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    if not groups:
        raise ValueError(r"needs a named group for each metric, as in 'acc=(?P<acc>\S+)'")
    return pattern


def _command(value: object) -> object:
    words = _listed(value)
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise ValueError("expected a shell command or a list of arguments; quote text that holds ': '")
    if not words or not words[0].strip():
        raise ValueError("is empty; give a command such as 'python train.py'")
    return value


Word = BeforeValidator(_word)
Switch = Annotated[bool, BeforeValidator(_switch)]
Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1, le=MAX_RANKS)]
Limit = Annotated[float, BeforeValidator(_limit)]
LimitOrAuto = Annotated[float | Literal["auto"], BeforeValidator(_limit_or_auto)]
Glob = Annotated[str, AfterValidator(_inside_working_folder)]
Device = Literal["cpu", "gpu", "ascend"]


class Section(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        # An unknown field stays, to be refused: {nodes:2} is the empty field "nodes:2".
        if not isinstance(data, dict):
            return data
        return {name: data[name] for name in data if data[name] is not None or name not in cls.model_fields}


class Resources(Section):
    device: Annotated[Literal["auto", "cpu", "gpu", "ascend"], Word] = "auto"
    nodes: Count | None = None
    ranks_per_node: Count | None = None
    devices: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] | None = None
    min_nodes: Count | None = None
    cpus_per_rank: Annotated[float, Field(ge=0.01, allow_inf_nan=False)] | None = None

    @property
    def ranks_on_each_node(self) -> int:
        return self.ranks_per_node or (len(self.devices) if self.devices else 1)


class Ascend(Section):
    hccn_conf: Text = "/etc/hccn.conf"
    rank_table: Text = "auto"
    bind_cpus: Switch = True


class Retry(Section):
    max: Annotated[int, Field(ge=0)] = 0
    node_losses: Annotated[int, Field(ge=0)] = 0
    without_progress: Annotated[int, Field(ge=1)] = 5
    backoff: Annotated[float, BeforeValidator(_seconds)] = 1.0


class Timeouts(Section):
    placement: Limit = 600.0
    start: LimitOrAuto = "auto"
    step: LimitOrAuto = "auto"
    stop: Limit = 30.0


class Best(Section):
    metric: Text
    mode: Annotated[Literal["max", "min"], Word] = "max"


class Checkpoints(Section):
    keep: Annotated[int, Field(ge=1)] = 2
    best: Best | None = None
    ranks: Annotated[Literal["first", "all"], Word] = "first"
    watch: Glob | None = None


class Metrics(Section):
    patterns: Annotated[list[Annotated[str, AfterValidator(_metric_pattern)]], BeforeValidator(_listed)] = []


class JobSpec(Section):
    name: Text = "job"
    workdir: Text = "."
    recipe: Text | None = None
    params: dict[str, Any] = {}
    run: Annotated[str | list[str], BeforeValidator(_command)] | None = None
    setup: Text | None = None
    python: Text | None = None
    framework: Annotated[Literal["mindspore", "paddle", "none"], Word] = "mindspore"
    cwd: Annotated[Literal["workdir", "per_rank"], Word] = "workdir"
    resources: Resources = Resources()
    ascend: Ascend = Ascend()
    env: dict[str, str] = {}
    outputs: Annotated[list[Glob], BeforeValidator(_listed)] = []
    retry: Retry = Retry()
    timeouts: Timeouts = Timeouts()
    checkpoints: Checkpoints = Checkpoints()
    metrics: Metrics = Metrics()
    check_replicas: Switch = True
