"""Bringing a data set to the batch at which a training goes on.

Random augmentation has a state that no interface gives away. The only way to it is to draw the earlier
batches again, and drop them.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from typing import Any, Callable

from ranklaunch_worker import session

LONGEST_REPLAY = 600.0  # seconds
_JUDGED_AFTER = 10.0
_SIGN_OF_LIFE_SECONDS = 2.0


def in_pipeline(dataset: Any, open_: Callable[[], Any], epoch: int, index: int) -> Any:
    """An iterator of a MindSpore data set. It spans all epochs, so it is replayed from the first."""
    iterator, length = open_(), dataset.get_dataset_size()
    replay = _Replay(epoch * length + index if can_jump(dataset) else 0)
    if all(replay.drop(iterator) for _ in range(epoch)) and replay.drop(iterator, index):
        return iterator
    iterator.stop()
    jump(dataset, epoch * length + index, is_exact=False)
    try:
        return open_()
    finally:
        dataset.set_init_step(0)


def can_jump(dataset: Any) -> bool:
    return hasattr(dataset, "set_init_step")  # the oldest MindSpores lack it


def jump(dataset: Any, step: int, is_exact: bool) -> None:
    """Have MindSpore itself begin at the step, the next time that the data set is opened."""
    import mindspore

    mindspore.dataset.config.set_fast_recovery(not is_exact)
    dataset.set_init_step(step)
    if not is_exact:
        session.warn(
            f"drawing the earlier batches again could take over {LONGEST_REPLAY / 60:g} minutes, so the data "
            "jumps ahead. Its order is as before; random augmentation, if it has any, differs from here on."
        )


def set_epoch(dataset: Any, epoch: int) -> None:
    samplers = (getattr(dataset, "sampler", None), getattr(dataset, "batch_sampler", None))
    for owner in (dataset, *samplers, getattr(samplers[1], "sampler", None)):
        if method := getattr(owner, "set_epoch", None):
            method(epoch)


def in_epoch(dataset: Any, index: int) -> Iterator[Any]:
    """The rest of an epoch of a sequence, or of a torch DataLoader."""
    if isinstance(dataset, (list, tuple, range)) or not hasattr(dataset, "__iter__"):
        return (dataset[at] for at in range(index, len(dataset)))
    iterator: Iterator[Any] = iter(dataset)
    _Replay(0).drop(iterator, index)
    return iterator


class _Replay:
    def __init__(self, batches: int) -> None:
        """It gives up if that many would take too long."""
        self._batches, self._dropped = batches, 0
        self._began = self._told = time.monotonic()

    def drop(self, iterator: Iterator[Any], count: float = math.inf) -> bool:
        """To the epoch's end at most. False if it has given up."""
        end, last = object(), self._dropped + count
        while self._dropped < last and next(iterator, end) is not end:
            now, self._dropped = time.monotonic(), self._dropped + 1
            if self._dropped == 1:
                self._began = now  # a shuffle buffer fills first
            if now - self._told > _SIGN_OF_LIFE_SECONDS:
                self._told = now
                session.note("drawing the earlier batches again, to go on with the very same data")
                session.phase("saving")  # under which the time limits rest
            spent = now - self._began
            if spent > _JUDGED_AFTER and spent * self._batches / self._dropped > LONGEST_REPLAY:
                return False
        return True
