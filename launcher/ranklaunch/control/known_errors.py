"""Errors of HCCL, NCCL, MindSpore and torch: whether they are a cause or a victim's, and what to try."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import IntEnum


class Blame(IntEnum):
    """The lower, the likelier it is the true cause."""

    LOST = 0  # a node or an actor, which is noticed later than its victims fail
    CAUSE = 1
    UNCLEAR = 2
    VICTIM = 3


@dataclass(frozen=True)
class KnownError:
    pattern: str
    advice: str
    blame: Blame = Blame.CAUSE
    retry: bool = True
    kind: str | None = None
    is_time_out: bool = False  # it waited in vain, so some other rank may be stuck
    is_hardware: bool = False


DISK_ADVICE = "Free some space there (TMPDIR moves a node's scratch folder), then use `launch resume`."
MEMORY_ADVICE = "Lower the batch size or the number of data workers, or put fewer ranks on a node."
_PEER_ADVICE = (
    "A peer did not answer. If every rank says so, check the network and that all make the same calls."
)

_KNOWN = (
    KnownError("No space left on device|Disk quota exceeded", DISK_ADVICE, retry=False, kind="disk_full"),
    KnownError(
        r"\b50705[56]\b|SUSPECT (MEM|REMOTE) ERROR|suspect device mem error|HCCS LINK ERROR",
        "A peer's card failed, or the link to it. Check them with `launch doctor`.",
        Blame.UNCLEAR,
    ),
    KnownError(
        r"(?i)\b(50705[34]|507010)\b|\bUCE ?ERROR|multi[- ]bit ECC error|device mem error"
        r"|uncorrectable (ECC|NVLink) error|GPU is lost|fallen off the bus"
        r"|(local catastrophic|device fatal) error|IBV_EVENT_DEVICE_FATAL",
        "The hardware has failed. Have the node checked; resources.spare_nodes lets a job go on without it.",
        is_hardware=True,
    ),
    KnownError("EI0001", "An HCCL_* variable has a bad value. Correct it in env.", retry=False),
    KnownError(
        "EI0003", "A collective got a bad argument. Check its data type, count and group.", retry=False
    ),
    KnownError(
        "EI0004|EI0014", "HCCL refused the rank table. Run `launch ranktable check` on it.", retry=False
    ),
    KnownError(
        "EI0005", "The ranks gave one collective different arguments. Compare their shapes.", retry=False
    ),
    KnownError(
        "EI0008", "The nodes have different CANN versions. Compare them with `launch doctor`.", retry=False
    ),
    KnownError("EI0016", "The cards' TLS settings differ. Align them with `hccn_tool -tls`.", retry=False),
    KnownError("EI0007", "HCCL could not set up a resource. Look for other jobs on these cards."),
    KnownError(
        "EI0019", "A port of HCCL is in use. Set HCCL_IF_BASE_PORT or HCCL_NPU_SOCKET_PORT_RANGE in env."
    ),
    KnownError("EJ0001", "An earlier process still holds the card. Find it with `npu-smi info`."),
    KnownError(
        r"(?<!OutOf)MemoryError\b|bad_alloc|Cannot allocate memory|DefaultCPUAllocator|Unable to allocate \d",
        MEMORY_ADVICE,
        kind="oom",
    ),
    KnownError(
        r"(?i)EI0011|EL0004|\b207001\b|ResourceExhausted|STATUS_ALLOC_FAILED|ERROR_MEMORY_ALLOCATION"
        r"|out[ _]?of[ _]?memory|memory (isn't|is not|not) enough|(not enough|insufficient)( \w+)? memory"
        r"|\bm?alloc(ate)?( \w+){0,3} memory failed|memory allocation failed"
        r"|failed to (malloc|alloc(ate)?( \w+){0,3} memory)",
        "The card's memory ran out, or on a CPU the machine's. Lower the batch size, or use mixed precision.",
        kind="oom",
    ),
    KnownError(
        "aclrtSetDevice failed|Duplicate GPU detected|invalid device ordinal",
        "The rank could not take its card. Let the script use DEVICE_ID or LOCAL_RANK, not a fixed id.",
    ),
    KnownError(
        "registered repeatedly", "Two processes joined as one rank. Call init() in only one of each rank."
    ),
    KnownError(
        "Unsupported device target",
        "This MindSpore build cannot use the device. Check it with `launch doctor`, or set resources.device.",
        retry=False,
    ),
    KnownError(
        "No module named '(mindspore|paddle|hccl|torch)",
        "The ranks' Python lacks it. Choose the right environment with `setup` or `python` in the spec.",
        retry=False,
    ),
    KnownError(
        "EI0012|EI0013", "A link failed, or the peer behind it. Check the cards' network.", Blame.UNCLEAR
    ),
    KnownError("unhandled (cuda|system) error", "Run again with NCCL_DEBUG: INFO in env.", Blame.UNCLEAR),
    KnownError(
        r"EI0002|EI0006|EI0015|EE1002|\b50704[68]\b|[Ss]tream synchronize timeout|Topology build timed out"
        r"|is the first one timed out|collective operation timeout|Timed out waiting \d+ms for",
        _PEER_ADVICE,
        Blame.VICTIM,
        is_time_out=True,
    ),
    KnownError(
        "remote process exited|Connection closed by (remote )?peer|The state of the cluster is error"
        "|Failed to connect to the meta server|gloo.*(Connection reset|Read error|Broken pipe)"
        "|Gloo connectFullMesh failed|Dist(Network|Store)Error",
        _PEER_ADVICE,
        Blame.VICTIM,
    ),
)


def recognise(text: str) -> KnownError | None:
    return next((known for known in _KNOWN if re.search(known.pattern, text)), None)
