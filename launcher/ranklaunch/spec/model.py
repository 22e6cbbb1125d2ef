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
    if re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}|UNLIMITED|INFINITE", text):
        return text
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
Switch = Annotated[bool, BeforeValidator(_switch)]
Text = Annotated[str, Field(min_length=1)]
Line = Annotated[Text, AfterValidator(_one_line)]
Place = Annotated[Text, AfterValidator(_place)]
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
    storage: Limit = 300.0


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


class Slurm(Section):
    partition: Line | None = None
    account: Line | None = None
    time: Annotated[Line, AfterValidator(_slurm_time)] | None = None
    options: Annotated[list[Annotated[Line, AfterValidator(_sbatch_option)]], BeforeValidator(_listed)] = []
    warn_before: Limit | None = None


class Kubernetes(Section):
    image: Line | None = None
    namespace: Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$")] | None = None
    memory: Line | None = None
    card_resource: Line | None = None
    keep_for: Annotated[float, BeforeValidator(_seconds)] = 3600.0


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
    inputs: dict[str, Place] = {}
    storage: Place | None = None
    outputs: Annotated[list[Glob], BeforeValidator(_listed)] = []
    retry: Retry = Retry()
    timeouts: Timeouts = Timeouts()
    checkpoints: Checkpoints = Checkpoints()
    metrics: Metrics = Metrics()
    check_replicas: Switch = True
    warm_start: Switch = True
    slurm: Slurm = Slurm()
    kubernetes: Kubernetes = Kubernetes()
