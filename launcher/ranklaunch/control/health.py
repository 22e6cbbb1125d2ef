"""The doctor's judgements: from what a node reports to findings with their remedies."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ranklaunch.plan.binding import Node

LOW_DISK_BYTES = 5 << 30
LARGEST_SKEW_SECONDS = 1.0
TESTED_MINDSPORES = ("2.0", "2.7", "2.10")
_CHOOSE_PYTHON = "Choose an environment that has it with `setup` or `python` in the spec."
_TOOLKIT_REMEDIES = {
    "CANN": "Install the CANN toolkit, and source its set_env.sh in the spec's `setup`.",
    "CUDA": "MindSpore needs CUDA 11.1 or 11.6. Put its lib64 on LD_LIBRARY_PATH in `setup`.",
}


class Finding(NamedTuple):
    place: str
    level: str  # ok, skipped, warning or FAIL
    topic: str
    text: str
    remedy: str = ""


def disk(place: str, free_bytes: int) -> Iterator[Finding]:
    text = f"{free_bytes / (1 << 30):.1f} GiB free in the temporary folder"
    if free_bytes >= LOW_DISK_BYTES:
        yield Finding(place, "ok", "disk", text)
    else:
        remedy = "Three checkpoints must fit there. Free some space, or set TMPDIR where Ray starts."
        yield Finding(place, "warning", "disk", text, remedy)


def clock(place: str, lead: float) -> Iterator[Finding]:
    text = f"{lead:+.2f} s from the driver's"
    if abs(lead) <= LARGEST_SKEW_SECONDS:
        yield Finding(place, "ok", "clock", text)
    else:
        yield Finding(place, "warning", "clock", text, "Run NTP or chrony on every node.")


def software(place: str, python: str, facts: Mapping[str, Any] | None, output: str) -> Iterator[Finding]:
    if facts is None:
        last_line = output.strip().rpartition("\n")[2]
        remedy = "Name a working Python, 3.9 or later, with `python` in the spec."
        yield Finding(place, "FAIL", "Python", f"{python} could not run the check: {last_line}", remedy)
        return
    yield Finding(place, "ok", "Python", f"{facts['python']} at {python}")
    if framework := facts.get("framework"):
        name, version = framework["name"], framework["version"]
        if framework["problem"]:
            yield Finding(place, "FAIL", name, framework["problem"], _CHOOSE_PYTHON)
        elif name == "MindSpore" and ".".join(version.split(".")[:2]) not in TESTED_MINDSPORES:
            remedy = f"ranklaunch has run with {', '.join(TESTED_MINDSPORES)}. `launch drill` tries this one."
            yield Finding(place, "warning", name, version, remedy)
        else:
            yield Finding(place, "ok", name, version)
    if toolkit := facts.get("toolkit"):
        name = toolkit["name"]
        if toolkit["found"]:
            yield Finding(place, "ok", name, toolkit["found"])
        else:
            yield Finding(place, "FAIL", name, "not found", _TOOLKIT_REMEDIES[name])


def cards(place: str, node: Node, needs_addresses: bool) -> Iterator[Finding]:
    listed = (f"{card['physical']} ({card['chip'] or 'unknown chip'})" for card in node.cards.values())
    yield Finding(place, "ok", "cards", ", ".join(listed))
    physical_ids = [card["physical"] for card in node.cards.values()]
    missing = [card for card in physical_ids if card not in node.card_addresses] if needs_addresses else []
    for card in missing:
        remedy = (
            f"Set one with `hccn_tool -i {card} -ip -s address IP netmask MASK`, or check ascend.hccn_conf."
        )
        yield Finding(place, "FAIL", "addresses", f"card {card} has no address", remedy)
    if node.card_addresses and not missing:
        yield Finding(place, "ok", "addresses", ", ".join(node.card_addresses.values()))


def pairs(place: str, bad: Mapping[str, str]) -> Iterator[Finding]:
    """`bad` says, for each such node, what is wrong."""
    for node, reason in bad.items():
        yield Finding(node, "FAIL", "pairs", reason, "Check its cards and its link, or leave it out.")
    if not bad:
        yield Finding(place, "ok", "pairs", "no node stands out as broken or slow")


def all_reduce(place: str, status: Mapping[str, Any]) -> Finding:
    if status["state"] == "succeeded":
        text = f"{len(status['ranks'])} rank(s) on {status['device']} got the right sum"
        return Finding(place, "ok", "all-reduce", text)
    cause = status["cause"] or {"rank": None, "message": "it was stopped", "advice": "Run it again."}
    who = "" if cause["rank"] is None else f"rank {cause['rank']} on {cause['host']}: "
    remedy = cause["advice"] or "Check that no firewall stands between the nodes."
    return Finding(place, "FAIL", "all-reduce", who + cause["message"], remedy)
