"""The fields of a job spec: types, defaults and meanings. After a change, run scripts/reference."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from pydantic.fields import FieldInfo

from ranklaunch.spec.limits import MAX_PATTERNS, MAX_RANKS
from ranklaunch.spec.values import (
    Cadence,
    Command,
    Count,
    Duration,
    Glob,
    GlobAnywhere,
    Limit,
    LimitOrAuto,
    Line,
    OneOrMany,
    Pattern,
    Place,
    SbatchOption,
    Search,
    SlurmTime,
    Switch,
    Text,
    Word,
)
from ranklaunch_worker.recipes.catalog import canonical

Device = Literal["cpu", "gpu", "ascend"]


def _field(default: Any, meaning: str, *, shown: str | None = None) -> Any:
    """Editors and the manual show `meaning`. `shown` describes a default that is not one fixed value."""
    return Field(default, description=meaning, json_schema_extra={"defaultText": shown} if shown else None)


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
        None,
        "Number of nodes",
        shown="as many as the rank table or, less the spares, `--hosts` names; else 1",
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
    spare_nodes: Annotated[int, Field(ge=0, le=MAX_RANKS)] = _field(
        0, "Further nodes that wait ready, to take the ranks of one that is lost or bad"
    )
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


class Rule(Section):
    match: Search | None = _field(None, "Text, or a regular expression, in the failed rank's last lines")
    exit_code: Annotated[int, Field(ge=1, le=255)] | None = _field(None, "The failed rank's exit code")
    then: Annotated[Literal["fail", "restart", "replace_node"], Word] = _field(
        ..., "`fail`, `restart` or `replace_node`"
    )


class Retry(Section):
    max: Annotated[int, Field(ge=0)] = _field(0, "Restarts after a failure")
    node_losses: Annotated[int, Field(ge=0)] = _field(
        0, "Lost nodes to survive, counted apart from `max`; at least one for each spare"
    )
    without_progress: Annotated[int, Field(ge=1)] = _field(
        5, "Give up after this many attempts in a row that got no further"
    )
    backoff: Duration = _field(1.0, "The first wait after an attempt that got no further")
    on_nan: Annotated[Literal["warn", "stop", "replay"], Word] = _field(
        "warn", "When a loss is not finite: `warn`, `stop`, or `replay` from the checkpoint before"
    )
    rules: Annotated[list[Rule], Field(max_length=MAX_PATTERNS)] = _field(
        [], "A list; the first rule that fits a failure decides what follows"
    )


class Timeouts(Section):
    placement: Limit = _field(600.0, "Limit for getting the nodes, and for a table that is `initializing`")
    start: LimitOrAuto = _field("auto", "Limit for `setup`, and for reaching the first step")
    step: LimitOrAuto = _field("auto", "Limit between two steps")
    total: Limit | None = _field(None, "Limit for the whole run, resumes included; it then stops cleanly")
    failure: Duration = _field(1.0, "Time for the other ranks, once one has failed, to save and leave")
    stop: Limit = _field(30.0, "Time for a clean stop before the ranks are killed")
    storage: Limit = _field(300.0, "How long an ending waits for a `storage` or a node's disk that is down")


class Best(Section):
    metric: Text = _field(..., "The metric that picks the best checkpoint, such as `val/top1`")
    mode: Annotated[Literal["max", "min"], Word] = _field(
        "max", "Whether the best value is the `max` or the `min`"
    )


class Checkpoints(Section):
    every: Cadence | None = _field(
        None,
        "The launcher saves and restores the training itself: `auto`, every so many steps, or as in `10m`",
        shown="`auto` for `job.steps`, else off",
    )
    keep: Annotated[int, Field(ge=1)] = _field(2, "How many of the newest stay, besides the best")
    best: Best | None = _field(None, "A checkpoint to keep besides the newest")
    ranks: Annotated[Literal["first", "all"], Word] = _field(
        "first", "Whose files are kept: the `first` rank's, or `all` if every rank saves a part"
    )
    watch: GlobAnywhere | None = _field(
        None, "Pattern of the checkpoint files or folders that an unchanged script writes"
    )
    done: Glob | None = _field(
        None, "The file whose arrival marks a watched folder whole", shown="as its trainer has it"
    )
    in_place: Switch = _field(
        False, "On a disk that all machines share: check and index what `watch` finds, and copy nothing"
    )


class Metrics(Section):
    patterns: Annotated[list[Pattern], Field(max_length=MAX_PATTERNS), OneOrMany] = _field(
        [], "Regular expressions over the output, with a named group for each metric"
    )


class Slurm(Section):
    partition: Line | None = _field(None, "The partition to submit to", shown="Slurm's")
    account: Line | None = _field(None, "The account to charge", shown="Slurm's")
    time: SlurmTime | None = _field(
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
    scheduler: Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$")] | None = _field(
        None,
        "The scheduler of the worker pods",
        shown="`volcano` on Ascend, as MindCluster needs; else Kubernetes' own",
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
    run: Command | None = _field(None, "Any command: a string goes through bash, a list is argv")
    resume_args: Command | None = _field(
        None, "Arguments that are added to `run` when there is a checkpoint to go on from"
    )
    setup: Text | None = _field(
        None, "Bash, run once on each node. The environment that it leaves is the ranks'"
    )
    python: Text | None = _field(
        None,
        "The ranks' interpreter. It needs neither Ray nor ranklaunch",
        shown="the one that `setup` put on `PATH`, else the launcher's",
    )
    framework: Annotated[Literal["mindspore", "torch", "paddle", "none"], Word] = _field(
        "mindspore",
        "Whose cluster variables to set: `mindspore` (with its scheduler), `torch`, `paddle` or `none`",
    )
    cwd: Annotated[Literal["workdir", "per_rank"], Word] = _field(
        "workdir", "`per_rank` gives each rank a private folder in which the workdir's files are visible"
    )
    resources: Resources = _field(Resources(), "The nodes, ranks and cards")
    ascend: Ascend = _field(Ascend(), "Settings for Ascend cards")
    env: dict[str, str] = _field(
        {},
        "Variables for `setup` and the ranks, as typed (`no`, `010`), with placeholders but no `$` expansion",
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
    notify: Command | None = _field(
        None, "A command to run at each restart and at the end, with the status as JSON on its input"
    )
    after: Text | None = _field(None, "A run that must succeed before this one starts; `--after` sets it")
    queue: Switch = _field(False, "Wait in turn for this machine; `--queue` sets it")
    check_replicas: Switch = _field(True, "Compare a script's weights across ranks at the end")
    warm_start: Switch = _field(True, "Start ranks from a process that has imported the framework ahead")
    slurm: Slurm = _field(Slurm(), "For `launch submit --to slurm`")
    kubernetes: Kubernetes = _field(Kubernetes(), "For `launch submit --to k8s`")

    @property
    def node_losses(self) -> int:
        return max(self.retry.node_losses, self.resources.spare_nodes)

    @property
    def survives_its_driver(self) -> bool:
        """Once it is submitted to a cluster."""
        return bool(self.retry.max or self.node_losses)


def section_of(field: FieldInfo) -> type[Section] | None:
    kinds = (field.annotation, *get_args(field.annotation))
    return next((kind for kind in kinds if kind in Section.__subclasses__()), None)


def fields_of(section: type[Section]) -> Iterator[tuple[tuple[str, ...], FieldInfo]]:
    """Every field and section below it, with its path."""
    for name, field in section.model_fields.items():
        yield (name,), field
        if inner := section_of(field):
            yield from (((name, *path), each) for path, each in fields_of(inner))
