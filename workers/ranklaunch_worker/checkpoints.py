"""Writing a checkpoint on the node, and finding the one to go on from."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ranklaunch_worker import protocol, session

# Checkpoints that may wait on the node for the driver before training waits too.
BACKLOG = 2
# Besides the one that is being written. A peer may still be at the one before that, but no further behind.
_KEPT_ON_NODE = 2
_WITHOUT_LAUNCHER = Path("checkpoints")


def latest_checkpoint() -> Path | None:
    """The local folder of the checkpoint to go on from, or None on a fresh start."""
    handed_back = os.environ.get("LAUNCH_CHECKPOINT")
    if handed_back:
        return Path(handed_back)
    if session.channel is not None or not _WITHOUT_LAUNCHER.is_dir():
        return None
    steps = [int(entry.name) for entry in _WITHOUT_LAUNCHER.iterdir() if entry.name.isdecimal()]
    return (_WITHOUT_LAUNCHER / str(max(steps))).resolve() if steps else None


@contextmanager
def checkpoint(step: int) -> Iterator[Path]:
    """Yield an empty folder to write into. It becomes the checkpoint only if the block ends well."""
    step = session.whole_step(step)
    if session.is_saved_by_us:
        raise session.UsageError(
            "the launcher saves this training itself, so job.checkpoint would get in its way. Write other "
            "files into LAUNCH_OUTPUT_DIR."
        )
    previous_phase = session.phase("saving")
    wait_for_room()
    with staged(step) as folder:
        yield folder
    session.phase(previous_phase)


def wait_for_room() -> None:
    while len(list(_staging().glob("*.ready"))) >= BACKLOG:
        time.sleep(10 * protocol.POLL_SECONDS)
        session.phase("saving")


@contextmanager
def staged(step: int) -> Iterator[Path]:
    """`checkpoint` without its wait and its phase, for a thread that writes while the rank trains."""
    with _draft(step) as folder:
        yield folder
        if session.keeps_checkpoints():
            _hand_over(folder, step)


@contextmanager
def staged_part(step: int, in_run_folder: bool, on_node: bool) -> Iterator[Path]:
    """`staged` for a save of which every rank writes a part."""
    assert session.channel is not None
    home = protocol.saves_folder(session.channel.folder.parent, int(os.environ.get("RANK_ID", "0")))
    for old in sorted(home.glob("[0-9]*"), key=lambda path: int(path.name))[:-_KEPT_ON_NODE]:
        shutil.rmtree(old.rename(old.with_name("old")))
    with _draft(step) as folder:
        yield folder
        if on_node:
            shutil.copytree(folder, home / "new", copy_function=os.link)
            (home / "new").rename(home / str(step))
        if in_run_folder:
            _hand_over(folder, step, is_part=True)


@contextmanager
def _draft(step: int) -> Iterator[Path]:
    _staging().mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{step}-", suffix=".partial", dir=_staging()))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _staging() -> Path:
    return session.channel.staging if session.channel else _WITHOUT_LAUNCHER.resolve()


def _hand_over(folder: Path, step: int, is_part: bool = False) -> None:
    if session.channel is None:
        final = folder.with_name(str(step))
        shutil.rmtree(final, ignore_errors=True)
        folder.rename(final)
    else:
        ready = folder.with_suffix(".ready")
        folder.rename(ready)
        session.send("checkpoint", step=step, folder=ready.name, is_part=is_part)
