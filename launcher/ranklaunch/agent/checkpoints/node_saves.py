"""The frequent saves of `checkpoints.every: auto`, which stay in the node's scratch folder."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from ranklaunch_worker.protocol import saves_folder


def common_steps(scratch: Path, ranks: Iterable[int]) -> set[int]:
    folders = (saves_folder(scratch, rank) for rank in ranks)
    return set.intersection(*({int(save.name) for save in folder.glob("[0-9]*")} for folder in folders))


def keep_only(scratch: Path, ranks: Iterable[int], step: int | None) -> None:
    """Parts of two attempts must never make one save."""
    for rank in ranks:
        for save in saves_folder(scratch, rank).glob("*"):
            if save.name != str(step):
                shutil.rmtree(save)
