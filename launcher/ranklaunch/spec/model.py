"""The fields of a job spec: types, defaults and meanings. After a change, run scripts/spec-reference."""

from __future__ import annotations

import contextlib
import math
import re
import reprlib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.fields import FieldInfo

from ranklaunch.spec.limits import MAX_PATTERNS
from ranklaunch.spec.limits import MAX_RANKS as MAX_RANKS
from ranklaunch_worker.recipes.catalog import canonical

SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_AMOUNT = re.compile(r"(\d+(?:\.\d*)?|\.\d+) *(ms|s|m|h|d) *")


def _seconds(value: object) -> float:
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


def _field(default: Any, meaning: str, *, shown: str | None = None) -> Any:
    """Editors and docs/spec.md show `meaning`. `shown` describes a default that is not one fixed value."""
    return Field(default, description=meaning, json_schema_extra={"defaultText": shown} if shown else None)


Word = BeforeValidator(_word)
OneOrMany = BeforeValidator(_listed, json_schema_input_type=str | list[str])
Switch = Annotated[
    bool, BeforeValidator(_switch, json_schema_input_type=bool | Literal["yes", "no", "on", "off"])
]
Text = Annotated[str, Field(min_length=1)]
Line = Annotated[Text, AfterValidator(_one_line)]
Place = Annotated[Text, AfterValidator(_place)]
Count = Annotated[int, Field(ge=1, le=MAX_RANKS)]
Duration = Annotated[float, BeforeValidator(_seconds, json_schema_input_type=str)]
Limit = Annotated[float, BeforeValidator(_limit, json_schema_input_type=str)]
LimitOrAuto = Annotated[
    float | Literal["auto"], BeforeValidator(_limit_or_auto, json_schema_input_type=Literal["auto"] | str)
]
Glob = Annotated[str, AfterValidator(_inside_working_folder)]
Pattern = Annotated[str, AfterValidator(_metric_pattern)]
SbatchOption = Annotated[Line, AfterValidator(_sbatch_option)]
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
    device: Annotated[Literal["auto", "cpu", "gpu", "ascend"], Word] = _field(
        "auto", "`ascend`, `gpu` or `cpu`; `auto` takes the first of these that is found"
    )
    nodes: Count | None = _field(
        None, "Number of nodes", shown="as many as `--hosts` or the rank table names, else 1"
    )
    ranks_per_node: Count | None = _field(
        None, "Ranks on each node", shown="as many as `devices` or the rank table names, else 1"
    )
    devices: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] | None = _field(
        None,
        "Logical ids, as masks count them: physical cards 4-7 in a container are 0-3",
        shown="any free cards",
    )
    min_nodes: Count | None = _field(None, "The fewest nodes with which the job may run", shown="all")
    cpus_per_rank: Annotated[float, Field(ge=0.01, allow_inf_nan=False)] | None = _field(
        None, "CPUs to reserve for each rank. Without it, ranks may outnumber cores"
    )

    @property
    def ranks_on_each_node(self) -> int:
        return self.ranks_per_node or (len(self.devices) if self.devices else 1)


class Ascend(Section):
    hccn_conf: Text = _field("/etc/hccn.conf", "The file with the cards' addresses, on each node")
    rank_table: Text = _field(
        "auto",
        "`auto` (ModelArts' table, else a generated one), `none`, or a path; a table decides the ranks",
    )
    bind_cpus: Switch = _field(True, "Bind each rank to a share of the CPUs near its card")


class Retry(Section):
    max: Annotated[int, Field(ge=0)] = _field(0, "Restarts after a failure")
    node_losses: Annotated[int, Field(ge=0)] = _field(0, "Lost nodes to survive, counted apart from `max`")
    without_progress: Annotated[int, Field(ge=1)] = _field(
        5, "Give up after this many attempts in a row that got no further"
    )
    backoff: Duration = _field(1.0, "The first wait after an attempt that got no further")


class Timeouts(Section):
    placement: Limit = _field(600.0, "Limit for getting the nodes, and for a table that is `initializing`")
    start: LimitOrAuto = _field("auto", "Limit for `setup`, and for reaching the first step")
    step: LimitOrAuto = _field("auto", "Limit between two steps")
    stop: Limit = _field(30.0, "Time for a clean stop before the ranks are killed")
    storage: Limit = _field(300.0, "How long the end of a run waits for a `storage` that is down")


class Best(Section):
    metric: Text = _field(..., "The metric that picks the best checkpoint, such as `val/top1`")
    mode: Annotated[Literal["max", "min"], Word] = _field(
        "max", "Whether the best value is the `max` or the `min`"
    )


class Checkpoints(Section):
    keep: Annotated[int, Field(ge=1)] = _field(2, "How many of the newest stay, besides the best")
    best: Best | None = _field(None, "A checkpoint to keep besides the newest")
    ranks: Annotated[Literal["first", "all"], Word] = _field(
        "first", "Whose files are kept: the `first` rank's, or `all` if every rank saves a part"
    )
    watch: Glob | None = _field(None, "Pattern of the checkpoint files that an unchanged script writes")


class Metrics(Section):
    patterns: Annotated[list[Pattern], Field(max_length=MAX_PATTERNS), OneOrMany] = _field(
        [], "Regular expressions over the output, with a named group for each metric"
    )


class Slurm(Section):
    partition: Line | None = _field(None, "The partition to submit to", shown="Slurm's")
    account: Line | None = _field(None, "The account to charge", shown="Slurm's")
    time: Annotated[Line, AfterValidator(_slurm_time)] | None = _field(
        None,
        "One allocation's limit: Slurm's own forms (a bare number is minutes), or a duration with a unit",
        shown="Slurm's",
    )
    options: Annotated[list[SbatchOption], OneOrMany] = _field(
        [], "Further long options of sbatch, such as `--qos=high`"
    )
    warn_before: Limit | None = _field(
        None, "How long before the limit the job saves and is requeued", shown="`timeouts.stop` + 30 s"
    )


class Kubernetes(Section):
    image: Line | None = _field(None, "The pods' image")
    namespace: Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$")] | None = _field(
        None, "Where the RayJob goes", shown="kubectl's"
    )
    memory: Line | None = _field(None, "Each worker pod's memory, such as `200Gi`")
    card_resource: Line | None = _field(
        None,
        "The resource to ask for; the newest Ascend hardware uses `huawei.com/npu`",
        shown="`huawei.com/Ascend910` or `nvidia.com/gpu`",
    )
    keep_for: Duration = _field(3600.0, "How long the pods, and their cards, stay after the job")


class JobSpec(Section):
    name: Text = _field("job", "The job's name", shown="the file's stem")
    workdir: Text = _field(".", "The code's folder; shipped to remote nodes")
    recipe: Annotated[Text, AfterValidator(canonical)] | None = _field(
        None, "A built-in recipe, or `module:Class` from the workdir"
    )
    params: dict[str, Any] = _field(
        {},
        "The recipe's parameters (`1e-4` is a number), or the values of `run`'s placeholders (text as typed)",
    )
    run: Annotated[str | list[str], BeforeValidator(_command)] | None = _field(
        None, "Any command: a string goes through bash, a list is argv"
    )
    setup: Text | None = _field(
        None, "Bash, run once on each node. The environment that it leaves is the ranks'"
    )
    python: Text | None = _field(
        None,
        "The ranks' interpreter. It needs neither Ray nor ranklaunch",
        shown="the one that `setup` put on `PATH`, else the launcher's",
    )
    framework: Annotated[Literal["mindspore", "paddle", "none"], Word] = _field(
        "mindspore", "Whose cluster variables to set: `mindspore` (with its scheduler), `paddle` or `none`"
    )
    cwd: Annotated[Literal["workdir", "per_rank"], Word] = _field(
        "workdir", "`per_rank` gives each rank a private folder in which the workdir's files are visible"
    )
    resources: Resources = _field(Resources(), "The nodes, ranks and cards")
    ascend: Ascend = _field(Ascend(), "Settings for Ascend cards")
    env: dict[str, str] = _field(
        {}, "Variables for `setup` and the ranks, as typed (`no`, `010`), without `$` expansion"
    )
    inputs: dict[str, Place] = _field(
        {}, "Data by name: a URL to stage on each node, or a path to use in place"
    )
    storage: Place | None = _field(None, "A bucket or folder to mirror the run folder to")
    outputs: Annotated[list[Glob], OneOrMany] = _field([], "Patterns of files to collect from the ranks")
    retry: Retry = _field(Retry(), "When to restart")
    timeouts: Timeouts = _field(Timeouts(), "Time limits: seconds, or durations such as `10m`")
    checkpoints: Checkpoints = _field(Checkpoints(), "Which checkpoints are kept")
    metrics: Metrics = _field(Metrics(), "Reading metrics from the output")
    check_replicas: Switch = _field(True, "Compare a script's weights across ranks at the end")
    warm_start: Switch = _field(True, "Start ranks from a process that has imported MindSpore ahead")
    slurm: Slurm = _field(Slurm(), "For `launch submit --to slurm`")
    kubernetes: Kubernetes = _field(Kubernetes(), "For `launch submit --to k8s`")


def section_of(field: FieldInfo) -> type[Section] | None:
    kinds = (field.annotation, *get_args(field.annotation))
    return next((kind for kind in kinds if kind in Section.__subclasses__()), None)


def fields_of(section: type[Section]) -> Iterator[tuple[tuple[str, ...], FieldInfo]]:
    """Every field and section below it, with its path."""
    for name, field in section.model_fields.items():
        yield (name,), field
        if inner := section_of(field):
            yield from (((name, *path), each) for path, each in fields_of(inner))
