"""Saving a job's outputs from a scratch folder that is about to be removed.

While an attempt runs, a plan in the scratch folder says where its outputs are. The driver withdraws the plan
once it has them. If the plan is still there when the folder is cleared, as after a killed agent or driver,
the outputs first move to a rescue folder, which nothing clears until a driver has collected it.
"""

import contextlib
import fcntl
import json
import os
import shutil
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from ranklaunch import files
from ranklaunch.errors import LaunchError
from ranklaunch.wire.orders import OutputsOrder
from ranklaunch.wire.requests import Listing

PLAN = "rescue.json"
FOLDER_PREFIX = "ranklaunch-outputs-"
_OWNER_SECONDS = 10  # for a killed agent to be gone


def outputs(order: OutputsOrder) -> Iterator[tuple[Path, str]]:
    """What is new among the patterns, then all of the output folder; each with its name. Links too."""
    for folder, patterns, since in (
        (Path(order["cwd"]), order["patterns"], order["since"] - 0.05),
        (Path(order["folder"]), ["."], 0),
    ):
        for path in sorted(set(files.matching(folder, patterns, order["skipped"], as_outputs=True))):
            with contextlib.suppress(FileNotFoundError):
                if path.lstat().st_ctime >= since:
                    yield path, str(path.relative_to(folder))


def write_plan(scratch: Path, target: str, orders: Mapping[int, OutputsOrder]) -> None:
    draft = scratch / f"{PLAN}.draft"
    draft.write_text(json.dumps({"target": target, "orders": orders}))
    draft.replace(scratch / PLAN)


def carry_out(scratch: Path, collected: Mapping[int, Collection[str] | None]) -> None:
    """`collected` has the names that the driver already holds, by rank; None stands for all."""
    plan = json.loads((scratch / PLAN).read_bytes())
    for rank, order in plan["orders"].items():
        if (held := collected.get(int(rank), ())) is None:
            continue
        for path, name in outputs(order):
            if name in held or path.is_symlink():
                continue
            place = _place(plan["target"], int(rank), name)
            if path.is_relative_to(scratch):
                shutil.move(path, place)
            elif not os.path.lexists(place):
                place.symlink_to(path)  # in the user's own folder, it is safe where it is
    (scratch / PLAN).unlink()


def keep_checkpoint(folder: str, target: str, rank: int, step: int) -> None:
    """One that the driver could not store. Only the rank's latest stays."""
    place = _place(target, rank, f"unstored-checkpoint-{step}")
    for earlier in place.parent.glob("unstored-checkpoint-*"):
        shutil.rmtree(earlier)
    shutil.move(folder, place)


def after_its_owner(scratch: Path) -> bool:
    """Carry out the plan of an agent that is gone. False if there is none, or if the agent lives."""
    with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
        descriptor = os.open(scratch, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        deadline = time.monotonic() + _OWNER_SECONDS
        while _is_ours(scratch / PLAN) and time.monotonic() < deadline:
            if lock(descriptor):
                carry_out(scratch, {})
                return True
            time.sleep(0.05)
    return False


def rescued(scratch: str, target: str, room: float) -> dict[int, Listing]:
    """The files of a rescue folder. Both paths come from a run folder, so neither is trusted."""
    if Path(scratch).name.startswith("ranklaunch-") and after_its_owner(Path(scratch)):
        shutil.rmtree(scratch, ignore_errors=True)  # its janitor may have died with the machine
    if _is_ours(Path(scratch, PLAN)):
        raise LaunchError(f"they are still in {scratch}, which a live job holds")
    if not is_rescue_folder(target):
        return {}
    listings = {}
    for folder in Path(target).glob("rank-[0-9]*"):
        paths = filter(Path.is_file, sorted(folder.rglob("*")))
        found = ((path, str(path.relative_to(folder))) for path in paths)
        listings[int(folder.name.removeprefix("rank-"))] = Listing(*files.describe_all(found, room))
    return listings


def remove(target: str) -> None:
    if is_rescue_folder(target):
        shutil.rmtree(target, ignore_errors=True)


def is_rescue_folder(path: str) -> bool:
    return Path(path).name.startswith(FOLDER_PREFIX) and _is_ours(Path(path))


def lock(descriptor: int) -> bool:
    """False if another process holds it. On a file system without locks, nobody does."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _is_ours(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return not path.is_symlink() and path.stat().st_uid == os.getuid()
    return False


def _place(target: str, rank: int, name: str) -> Path:
    Path(target).mkdir(mode=0o700, exist_ok=True)
    place = Path(target, f"rank-{rank}", name)
    place.parent.mkdir(parents=True, exist_ok=True)
    return place
