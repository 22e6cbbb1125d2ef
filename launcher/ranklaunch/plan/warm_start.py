"""Which jobs may start from a standby that has imported the framework, and what that standby is told."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from ranklaunch.frameworks import framework_of
from ranklaunch.plan import environment
from ranklaunch.plan.binding import Node
from ranklaunch.spec.command import placeholders, with_arguments
from ranklaunch.spec.model import Device, JobSpec
from ranklaunch.wire.orders import StandbyOrder
from ranklaunch_worker.protocol import TRAINER

_MORE_THAN_ONE_COMMAND = re.compile(r"[;&|<>()`\n]")
_LITERAL = re.compile(r"[\w./+@%:,=][\w./+@%:,=-]*")
# With these, Python's start or MindSpore's import does something that is each rank's own.
_PERSONAL = ("BASH_ENV", "PYTHONSAFEPATH", "GLOG_log_dir", "MS_PROFILER_OPTIONS", "MS_ENABLE_TFT")


def may_start_warm(spec: JobSpec) -> bool:
    # MindSpore fixes its default checkpoint folder as it is imported, so the ranks must share theirs.
    is_possible = framework_of(spec).warm_modules and spec.cwd == "workdir"
    # Nor could the import read a variable that is filled in later.
    is_settled = all(name.startswith(("params.", "run.")) for name in placeholders([*spec.env.values()]))
    return bool(spec.warm_start and is_possible and is_settled)


def standby_order(
    spec: JobSpec, device: Device, node: Node, cards: Iterable[str], cpus: Iterable[Sequence[int]]
) -> StandbyOrder | None:
    """The same for all of a node's ranks, in every attempt. None if they start plainly.

    `cpus` are those that each rank is bound to.
    """
    if not may_start_warm(spec):
        return None
    env = environment.shared_environment(spec, device, node, cards)
    words = _words(spec, node)
    if not words or words[0] not in ("python", "python3", node.python) or any(map(env.get, _PERSONAL)):
        return None
    arguments = _program(words[1:], env)
    if not arguments:
        return None
    return {
        "python": words[0],
        "arguments": arguments,
        "modules": framework_of(spec).warm_modules,
        "importers": framework_of(spec).importers,
        "env": env,
        "cwd": node.workdir,
        "interpreter": node.python,
        "spares": [] if device == "cpu" else [*map(list, cpus), []],  # the last is for the scheduler
        "refills": bool(spec.retry.max or spec.node_losses),
    }


def _words(spec: JobSpec, node: Node) -> list[str]:
    """The command's words, before any expansion; none if it is more than one simple command."""
    if spec.run is None:
        return [node.python, "-m", TRAINER, str(spec.recipe)]
    if isinstance(run := with_arguments(spec.run, spec.resume_args or []), list):
        return run
    line = run.strip().replace("\\\n", "")
    try:
        return [] if _MORE_THAN_ONE_COMMAND.search(line) else shlex.split(line)
    except ValueError:
        return []


def _program(arguments: list[str], env: Mapping[str, str]) -> list[str]:
    """The arguments that name what Python runs, if they are the same for every rank."""
    if arguments[:1] == ["-u"] and env["PYTHONUNBUFFERED"] not in ("", "0"):
        arguments = arguments[1:]
    if arguments[:1] == ["-m"]:
        count = 3 if arguments[1:2] == [TRAINER] else 2
        names = arguments[1:count]
    else:
        count, names = 1, arguments[:1]
    return arguments[:count] if len(arguments) >= count and all(map(_LITERAL.fullmatch, names)) else []
