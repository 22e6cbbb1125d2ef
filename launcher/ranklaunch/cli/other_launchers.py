"""Command lines written for msrun or torchrun, and what they are here."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Mapping

from ranklaunch.errors import InputError

NAMES = ("msrun", "torchrun")
SCRIPT_SUFFIXES = (".py", ".sh")
_MODULES = ("torch.distributed.run", "torch.distributed.launch")
_INTERPRETER = re.compile(r"python[\d.]*|bash|sh")
_FLAGS = re.compile(r"--(standalone|module|no_python|run_path|use_env|virtual_local_rank)")
_OPTIONS = re.compile(
    r"-[rt]|--((local_)?worker_num|master_(addr|port)|node_rank|log_dir|join|cluster_time_out|bind_(core|numa)"
    r"|sim_(level|rank_id)|rank_table_file|worker_log_name|tail_worker_log|nnodes?|nproc(_per_node)?|rdzv_\w+"
    r"|max_restarts|monitor_interval|start_method|event_log_handler|role|redirects|tee|local_(ranks_filter|addr)"
    r"|duplicate_std(out|err)_filters|logs_specs|numa_binding|signals_to_handle|shutdown_timeout)"
)
_ABBREVIATED = {"--nproc": "--nproc_per_node", "--nnode": "--nnodes"}
_FIELDS = {
    "--max_restarts": "retry.max",
    "--rank_table_file": "ascend.rank_table",
    "--cluster_time_out": "timeouts.start",
}
_MSRUN_RANKS = 8  # its default, for a node and for the job


def split(args: list[str], takes_value: Mapping[str, bool]) -> tuple[list[str], dict[str, str], list[str]]:
    """Our options; the other launcher's name and options, with their values; and all from the job on."""
    ours: list[str] = []
    theirs: dict[str, str] = {}
    rest = list(args)
    while rest and rest[0] != "--":
        word, following = rest[0], rest[1] if len(rest) > 1 else ""
        flag, equals, value = word.partition("=")
        name = flag[:2] + flag[2:].replace("-", "_")
        is_interpreter = _INTERPRETER.fullmatch(os.path.basename(word)) and (
            following.endswith(SCRIPT_SUFFIXES) or following in ("-m", "-u")
        )
        count = 1
        if word in NAMES or is_interpreter:
            theirs[word] = ""
            count += following == "-u"
        elif word == "-m" and following in _MODULES:
            theirs["torchrun"], count = "", 2
        elif not word.startswith("-"):
            break
        elif _FLAGS.fullmatch(name):
            theirs[name] = ""
        elif _OPTIONS.fullmatch(name):
            if not equals and not following.startswith("--") and not following.endswith(SCRIPT_SUFFIXES):
                value, count = following, 2
            theirs[_ABBREVIATED.get(name, name)] = value
        else:
            count += takes_value.get(word, False)
            ours += rest[:count]
        del rest[:count]
    return ours, theirs, rest


def refusal(command: str, ours: list[str], theirs: dict[str, str], job: list[str]) -> InputError:
    left, notes = dict(theirs), []
    ranks, nodes = _size(left)
    fewest, _, most = nodes.rpartition(":")
    fields = {
        "resources.nodes": most if most != "1" else "",
        "resources.min_nodes": fewest * (fewest != most),
    }
    fields |= {field: left.pop(name, "") for name, field in _FIELDS.items()}
    if left.get("--bind_core", "").lower() in ("true", "false"):
        fields["ascend.bind_cpus"] = left.pop("--bind_core").lower()
    if ranks and not ranks.isdecimal():
        notes.append("Put the number of ranks on each node in place of N.")
    if most != "1" and command != "submit" and not re.search("--hosts|--address", " ".join(ours)):
        notes.append("Run it once, not on each node, and name the machines with --hosts A,B or --address.")

    words = ["launch", *[command] * (command != "run")]
    words += ["-n", ranks if ranks.isdecimal() else "N"] if ranks else []
    words += [word for field, value in fields.items() if value for word in ("--set", f"{field}={value}")]
    if command == "run" and left.pop("--join", "").lower() == "false":
        words.append("--detach")
    words += [*ours, *["-m"] * (left.pop("--module", None) is not None), *(job or ["SCRIPT"])]
    if dropped := [name for name in left if name.startswith("-")]:
        notes.append(f"Left out: {', '.join(dropped)}. Addresses, ports and logs are the launcher's work.")
    is_launcher = any(name in NAMES or name.startswith("-") for name in theirs)
    cause = "this is written for msrun or torchrun" if is_launcher else "a script needs no interpreter's name"
    return InputError("\n".join([f"{cause}. The equivalent command is:", f"  {shlex.join(words)}", *notes]))


def _size(left: dict[str, str]) -> tuple[str, str]:
    """Ranks on each node, and nodes. It takes the options that it reads."""
    if not left.keys() & {"msrun", "--worker_num", "--local_worker_num"}:
        return left.pop("--nproc_per_node", ""), left.pop("--nnodes", "") or "1"
    local = left.pop("--local_worker_num", str(_MSRUN_RANKS))
    total = left.pop("--worker_num", local)
    if not all(re.fullmatch(r"[1-9]\d{0,8}", text) for text in (local, total)):
        return "N", "1"
    nodes = math.ceil(int(total) / int(local))
    ranks, uneven = divmod(int(total), nodes)
    return "N" if uneven else str(ranks), str(nodes)
