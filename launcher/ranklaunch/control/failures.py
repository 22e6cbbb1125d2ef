"""What an exit means, and which of an attempt's failures is the true cause."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ranklaunch.control.known_errors import MEMORY_ADVICE, Blame, recognise
from ranklaunch.plan.placement import NodeName
from ranklaunch.wire.events import Ended

USAGE_CODES = (2, 126, 127)  # bad arguments, not executable, not found
_HOPELESS_EXCEPTIONS = ("UsageError", "SyntaxError", "IndentationError", "TabError")
_SECTION_TITLE = re.compile(r"- [\w +]+:( \(For framework developers\))?")  # of MindSpore's errors
_LONGEST_HEADLINE = 500
_SIGNAL_ADVICE: dict[int, str] = {
    signal.SIGKILL: "Find out which process or person sent it. The kernel counted no out-of-memory kill.",
    signal.SIGSEGV: "Native code crashed. Set PYTHONFAULTHANDLER: 1 in env to see where.",
    signal.SIGBUS: "Shared memory may be full. Enlarge /dev/shm, or use fewer data workers.",
}


@dataclass(frozen=True)
class Failure:
    kind: str
    message: str
    time: float
    rank: int | None = None
    exit_code: int = 1
    blame: Blame = Blame.CAUSE
    retry: bool = True
    advice: str = ""
    traceback: str = ""
    last_lines: tuple[str, ...] = ()
    is_time_out: bool = False  # of a collective
    device_error: str = ""  # the first in CANN's log
    is_nodes_fault: bool = False
    is_ruled: bool = False  # one of `retry.rules` has decided
    node: NodeName | None = None  # if it is no rank's
    step: int | None = None  # if it is not the rank's last


@dataclass(frozen=True)
class Cause:
    failure: Failure
    same: tuple[int, ...] = ()  # other ranks with an equal error
    others: tuple[tuple[tuple[int, ...], str], ...] = ()  # later failures, equal ones grouped
    verdict: str = ""  # why no further attempt follows


def diagnose(rank: int | None, report: Ended, through_shell: bool) -> Failure:
    """A supervisor's report of a process that ended badly. A rank of None is the scheduler."""
    code, error = report.code, report.error
    if through_shell and not error and 128 < code < 128 + signal.SIGRTMIN:
        code = 128 - code  # how a shell tells of a signal
    # Start-up retries print connection warnings even in ranks that are well.
    printed = [line for line in report.last_lines if not line.startswith("[WARNING]")]
    evidence, advice = "\n".join(printed[-15:]), ""
    if code < 0 or error.get("vanished"):
        kind = "signal"
        message = f"killed by {_signal_name(-code)}" if code < 0 else error["message"]
        advice = _SIGNAL_ADVICE.get(-code, "")
        if -code != signal.SIGABRT:
            evidence = ""  # it had no say in the matter
        if (-code == signal.SIGKILL or code > 0) and report.oom:
            kind, message, advice = "oom", "killed by the kernel: out of memory", MEMORY_ADVICE
    elif error.get("traceback"):
        kind, message, evidence = "exception", headline(error["message"]), error["message"]
    else:
        said = error.get("message", "")
        said = said if error.get("exception") == "UsageError" else headline(said)  # ours hold their remedies
        kind, message = "exit", f"exited with code {code}" + (f": {said}" if said else "")
    known = recognise(evidence)
    if (
        not known and evidence and error.get("exception", "") in ("", "RuntimeError")
    ):  # else it is Python's own
        known = recognise(report.device_error)
    return Failure(
        kind=known.kind if known and known.kind else kind,
        message=message if rank is not None else f"MindSpore's scheduler: {message}",
        time=report.time,
        rank=rank,
        exit_code=1 if rank is None else code if code > 0 else 128 - code,
        blame=known.blame if known else Blame.CAUSE,
        retry=known.retry if known else error.get("exception") not in _HOPELESS_EXCEPTIONS,
        advice=known.advice if known else advice,
        traceback=error.get("traceback", ""),
        last_lines=tuple(report.last_lines),
        is_time_out=bool(known and known.is_time_out),
        device_error=report.device_error,
        is_nodes_fault=bool(known and known.is_hardware),
    )


def headline(message: str) -> str:
    """The first line that says something, after any that only announce it."""
    said: list[str] = []
    for line in map(str.strip, message.splitlines()):
        if re.search(r"[^\W_]", line) and not _SECTION_TITLE.fullmatch(line):
            said.append(line)
            if not line.endswith(":"):
                break
    text = " ".join(said)
    return text if len(text) <= _LONGEST_HEADLINE else f"{text[:_LONGEST_HEADLINE]}…"


def root_cause(failures: Sequence[Failure]) -> Cause:
    """The earliest failure that is not a victim's."""
    first, *later = sorted(failures, key=lambda failure: (failure.blame, failure.time))
    groups: dict[str, list[Failure]] = {}
    for failure in later:
        if failure.rank is not None and failure.rank != first.rank:
            groups.setdefault(signature(failure), []).append(failure)
    same = _ranks(groups.pop(signature(first), []))
    return Cause(first, same, tuple((_ranks(group), group[0].message) for group in groups.values()))


def _ranks(failures: Iterable[Failure]) -> tuple[int, ...]:
    return tuple(sorted({failure.rank for failure in failures if failure.rank is not None}))


def signature(failure: Failure) -> str:
    """Messages that differ only in numbers, such as the rank or an address, are one error."""
    return f"{failure.exit_code} " + re.sub(r"0x[0-9a-f]+|\d+", "#", failure.message)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
