"""Waiting before the first attempt: for the run that this one comes `after`, and in the queue."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from ranklaunch.control.failures import Failure
from ranklaunch.errors import LaunchError
from ranklaunch.spec.command import used_placeholders
from ranklaunch.spec.model import JobSpec
from ranklaunch.store import known
from ranklaunch.store.checkpoints import Checkpoint
from ranklaunch.store.run import LIVE_STATES, RunFolder

_LOOK_SECONDS = 0.5
_ADVICE = "Once that run has succeeded, `launch resume` starts this one. --set after=FOLDER names another."


async def until_its_turn(
    spec: JobSpec, run: RunFolder, tell: Callable[[str], None]
) -> Checkpoint | Failure | None:
    """The earlier run's checkpoint, if the spec uses it."""
    needs_checkpoint = any(name.startswith("after.") for name in used_placeholders(spec))
    earlier = None
    try:
        # Once this run has begun, the other may have been cleaned away.
        if spec.after and (needs_checkpoint or not run.stored_status()["attempts"]):
            earlier = await _outcome_of(RunFolder(Path(spec.after)), needs_checkpoint, tell)
    except LaunchError as error:
        return Failure("dependency", str(error), time.time(), retry=False, advice=_ADVICE)
    if spec.queue and (ahead := known.ahead_of(run)):
        tell(f"waiting in the queue, behind {ahead.path.name}")
        while known.ahead_of(run):
            await asyncio.sleep(_LOOK_SECONDS)
    return earlier


async def _outcome_of(
    other: RunFolder, needs_checkpoint: bool, tell: Callable[[str], None]
) -> Checkpoint | None:
    if (status := other.status())["state"] in LIVE_STATES:
        tell(f"waiting for {status['id']} to succeed")
    while status["state"] in LIVE_STATES:
        await asyncio.sleep(_LOOK_SECONDS)
        status = other.status()
    if status["state"] != "succeeded":
        raise LaunchError(f"it comes after {status['id']}, whose state is {status['state']}")
    if not needs_checkpoint:
        return None
    steps = [checkpoint["step"] for checkpoint in status["checkpoints"]]
    if (step := status["best_step"] if status["best_step"] in steps else max(steps, default=None)) is None:
        raise LaunchError(f"it needs a checkpoint of {status['id']}, which has none")
    if isinstance(found := await asyncio.to_thread(other.checkpoints.examine, step), str):
        raise LaunchError(f"the checkpoint of step {step} of {status['id']} is damaged: {found}")
    tell(f"it starts from the checkpoint of step {step} of {status['id']}")
    return found
