"""Checks that span several fields of a spec, or look at the disk."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterator

from ranklaunch.frameworks import framework_of
from ranklaunch.spec import recipes
from ranklaunch.spec.command import placeholders, takes_arguments, used_placeholders, with_arguments
from ranklaunch.spec.document import FieldPath
from ranklaunch.spec.limits import MAX_ARGUMENT_BYTES, MAX_RANKS
from ranklaunch.spec.model import JobSpec
from ranklaunch_worker import protocol

Problem = tuple[FieldPath, str]

_ONLY_INPUTS = "A recipe's params may name only the spec's inputs, ${run.id} and ${after.file}."
_SET_BY_LAUNCHER = {
    "RANK_ID": "",
    "LOCAL_RANK": "",
    "MS_ROLE": "",
    "MS_NODE_ID": "",
    "MS_SCHED_HOST": "",
    "MS_SCHED_PORT": "",
    "LAUNCH_ATTEMPT": "",
    "LAUNCH_RUN_ID": "",
    "LAUNCH_CHECKPOINT": "",
    "LAUNCH_DEVICE": "",
    "LAUNCH_OUTPUT_DIR": "",
    protocol.CHANNEL_VARIABLE: "",
    protocol.KEEPS_CHECKPOINTS_VARIABLE: "; checkpoints.ranks decides",
    protocol.SAVE_EVERY_VARIABLE: "; checkpoints.every decides",
    protocol.CHECK_REPLICAS_VARIABLE: "; check_replicas decides",
    "DEVICE_ID": "; resources.devices chooses the cards",
    "RANK_SIZE": "; it follows from resources",
    "DEVICE_NUM": "; it follows from resources",
    "MS_WORKER_NUM": "; it follows from resources",
    "RANK_TABLE_FILE": "; name your table in ascend.rank_table",
}


def problems(spec: JobSpec) -> Iterator[Problem]:
    if spec.recipe is not None and spec.run is not None:
        yield ("run",), "give either recipe or run, not both."
    elif spec.recipe is not None:
        yield from _recipe_problems(spec, spec.recipe)
    elif spec.run is not None:
        yield from _command_problems(spec, spec.run)
    else:
        yield ("run",), "is missing. Give a command in run, or a recipe in recipe."
    if not os.path.isdir(spec.workdir):
        yield ("workdir",), f"{spec.workdir} is not a folder. The path is relative to the spec file."
    yield from _resource_problems(spec)
    yield from _length_problems(spec)
    for name in spec.env:
        if name in _SET_BY_LAUNCHER or (name and re.fullmatch(framework_of(spec).reserved, name)):
            instead = _SET_BY_LAUNCHER.get(name, "")
            yield ("env", name), f"the launcher sets this for each rank. Remove it{instead}."
        elif not re.fullmatch(r"[^=:\s\0]+", name):
            yield ("env", name), "is not a variable's name. Write NAME: value, with a space after the colon."
    for index, rule in enumerate(spec.retry.rules):
        if rule.match is None and rule.exit_code is None:
            yield ("retry", "rules", index), "does not say when it applies. Add match or exit_code."
    yield from _watch_problems(spec)
    if spec.checkpoints.every and spec.run:
        yield from _every_problems(spec, spec.run)


def _every_problems(spec: JobSpec, run: str | list[str]) -> Iterator[Problem]:
    field = ("checkpoints", "every")
    own = [f"${{{name}}}" for name in placeholders(run) if name.startswith("checkpoint.")]
    own += ["checkpoints.watch"] * bool(spec.checkpoints.watch) + ["resume_args"] * bool(spec.resume_args)
    if own:
        yield (
            field,
            f"has the launcher do the resuming, and {own[0]} has the script do it. Remove one of them.",
        )
    if spec.resources.min_nodes:
        yield field, "saves each rank's own state, so resources.min_nodes cannot apply. Remove one of them."


def _watch_problems(spec: JobSpec) -> Iterator[Problem]:
    policy, watch = spec.checkpoints, spec.checkpoints.watch or ""
    if watch.startswith("/") and not policy.in_place:
        remedy = "On a disk that all machines share, add in_place: true."
        yield ("checkpoints", "watch"), f"must name files inside the rank's working folder. {remedy}"
    if watch and policy.ranks == "all" and spec.cwd != "per_rank" and "${RANK_ID}" not in watch:
        remedy = "Use cwd: per_rank, or put ${RANK_ID} in the pattern. For folders, leave out ranks."
        yield ("checkpoints", "watch"), f"with ranks: all, each rank must match only its own files. {remedy}"
    for name in ("done",) * bool(policy.done) + ("in_place",) * policy.in_place:
        if not watch:
            yield ("checkpoints", name), "needs checkpoints.watch. Add that, or remove this field."
        elif not watches_folders(spec):
            remedy = "Remove ranks: all, ${RANK_ID} and cwd: per_rank; every rank's files are found."
            yield ("checkpoints", name), f"is for checkpoints that the ranks write together. {remedy}"


def watches_folders(spec: JobSpec) -> bool:
    """Whether the ranks share what `watch` matches, so that it may be folders that they all write into."""
    watch = spec.checkpoints.watch or "${RANK_ID}"
    is_shared = spec.cwd == "workdir" or watch.startswith("/")
    return is_shared and spec.checkpoints.ranks == "first" and "${RANK_ID}" not in watch


def unused_values(spec: JobSpec) -> list[str]:
    used = used_placeholders(spec)
    named = [f"params.{name}" for name in spec.params] if spec.run else []
    return [name for name in (*named, *(f"inputs.{name}" for name in spec.inputs)) if name not in used]


def _recipe_problems(spec: JobSpec, recipe: str) -> Iterator[Problem]:
    for name, message in recipes.param_problems(spec, recipe):
        yield ("recipe",) if name == "recipe" and name not in spec.params else ("params", name), message
    known = _known_everywhere(spec)
    for name, value in spec.params.items():
        for used in placeholders([value]) if isinstance(value, str) else ():
            if used not in known:
                hint = _suggest(used, known) if spec.inputs or used[:6] == "after." else _ONLY_INPUTS
                yield ("params", name), f"${{{used}}} is not defined. {hint}"
    if not framework_of(spec).runs_recipes:
        yield ("framework",), "recipes train with MindSpore. Remove this field, or use run."
    if spec.resume_args:
        yield ("resume_args",), "is for scripts; a recipe resumes by itself. Remove it."
    if spec.checkpoints.watch:
        yield ("checkpoints", "watch"), "is for scripts; a recipe hands in its own checkpoints. Remove it."


def _command_problems(spec: JobSpec, run: str | list[str]) -> Iterator[Problem]:
    known = _known_in_commands(spec)
    for field, command in (("run", run), ("resume_args", spec.resume_args or [])):
        for name in (name for name in placeholders(command) if name not in known):
            yield (field,), f"${{{name}}} is not defined. {_suggest(name, known)}"
    if spec.resume_args and isinstance(run, str) and not takes_arguments(run):
        remedy = "End `run` with the training command; the launcher keeps its output without a `tee`."
        yield ("resume_args",), f"would go to the end of `run`, where no program takes them. {remedy}"
    try:
        with_arguments(run, spec.resume_args or [])
    except ValueError as error:
        yield ("resume_args",), f"cannot be split into words: {str(error).lower()}. Mend it, or write a list."


def _known_everywhere(spec: JobSpec) -> list[str]:
    return [
        *(f"inputs.{name}" for name in spec.inputs),
        "run.id",
        *["after.dir", "after.file"] * bool(spec.after),
    ]


def _known_in_commands(spec: JobSpec) -> list[str]:
    own = (f"checkpoint.{name}" for name in ("dir", "file", "step"))
    return [*(f"params.{name}" for name in spec.params), *own, *_known_everywhere(spec)]


def unfilled_placeholders(spec: JobSpec) -> Iterator[str]:
    """Outside commands they are no error, since the script may fill them in itself."""
    places: list[tuple[str, list[str], list[str]]] = [
        ("outputs", spec.outputs, ["run.id"]),
        ("checkpoints.watch", [spec.checkpoints.watch or ""], ["run.id"]),
    ]
    in_env = _known_in_commands(spec)
    places += [(f"env.{name}", [value], in_env) for name, value in spec.env.items()]
    for field, texts, known in places:
        for name in (name for name in placeholders(texts) if name not in known):
            yield f"{field}: ${{{name}}} is not defined, and stays as text. {_suggest(name, known)}"


def _length_problems(spec: JobSpec) -> Iterator[Problem]:
    texts: list[tuple[FieldPath, str]] = [(("setup",), spec.setup or "")]
    texts += [(("run",), word) for word in ([spec.run] if isinstance(spec.run, str) else spec.run or ())]
    texts += [(("env", name), f"{name}={value}") for name, value in spec.env.items()]
    for field, text in texts:
        if len(text.encode()) > MAX_ARGUMENT_BYTES:
            yield field, f"has over {MAX_ARGUMENT_BYTES:,} bytes, too many for Linux. Put it in a file."


def _resource_problems(spec: JobSpec) -> Iterator[Problem]:
    resources = spec.resources
    has_table = spec.ascend.rank_table not in ("auto", "none")
    if resources.devices:
        field = ("resources", "devices")
        if len(set(resources.devices)) < len(resources.devices):
            yield field, "names a card twice. Give each rank a card of its own."
        if len(resources.devices) < resources.ranks_on_each_node:
            wanted = resources.ranks_on_each_node
            yield field, f"has {len(resources.devices)} cards for {wanted} ranks. List one for each rank."
        if resources.device == "cpu":
            yield field, "chooses cards, but resources.device is cpu. Remove one of them."
        if has_table:
            yield field, "the table in ascend.rank_table already chooses the cards. Remove one of them."
    if has_table and resources.device in ("cpu", "gpu"):
        yield (
            ("ascend", "rank_table"),
            f"is for Ascend, but resources.device is {resources.device}. Remove it.",
        )
    if has_table and not os.path.exists(spec.ascend.rank_table):
        remedy = "Give auto, none, or a path relative to the spec file."
        yield ("ascend", "rank_table"), f"{spec.ascend.rank_table} does not exist. {remedy}"
    if has_table and resources.spare_nodes:
        yield ("resources", "spare_nodes"), "ascend.rank_table fixes the nodes. Remove one of them."
    if resources.min_nodes is not None:
        field = ("resources", "min_nodes")
        if has_table or spec.checkpoints.ranks == "all":
            fixed_by = "ascend.rank_table" if has_table else "checkpoints.ranks: all"
            yield field, f"{fixed_by} fixes the number of ranks. Remove one of them."
        elif resources.min_nodes > (resources.nodes or 1):
            yield field, f"is more than resources.nodes ({resources.nodes or 1}). Lower it."
    if ((resources.nodes or 1) + resources.spare_nodes) * resources.ranks_on_each_node > MAX_RANKS:
        yield ("resources",), f"asks for more than {MAX_RANKS:,} ranks. Lower nodes or ranks_per_node."


def _suggest(name: str, known: list[str]) -> str:
    if name.startswith("after.") and "after.dir" not in known:
        return "Name the earlier run with --after."
    near = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {near[0]}?" if near else f"Choose from {', '.join(known)}."
