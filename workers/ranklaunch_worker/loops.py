"""`job.steps`, for a hand-written training loop."""

from __future__ import annotations

import atexit
import contextlib
import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ranklaunch_worker import session
from ranklaunch_worker.saving import randomness, seeking
from ranklaunch_worker.saving import training as trainings
from ranklaunch_worker.session import UsageError
from ranklaunch_worker.true_steps import teller

# A loop that was left by `break` is still open while the script holds its iterator, as a progress bar does.
_open_loop = contextlib.ExitStack()
atexit.register(_open_loop.close)


def steps(dataset: Any, epochs: int = 1, state: Sequence[Any] = ()) -> Iterator[tuple[int, Any]]:
    """Yields each step's number, from 1 and across the epochs, with its batch.

    Under the launcher it also saves the objects in `state`, and after a restart restores them and goes on at
    the next batch. `dataset` is a MindSpore data set, a torch DataLoader or any sequence.
    """
    if isinstance(epochs, bool) or int(epochs) != epochs or epochs < 0:
        raise UsageError(f"job.steps takes a whole number of epochs, not {epochs!r}.")
    owners = state if isinstance(state, (list, tuple)) else [state]
    if not owners:
        raise UsageError("job.steps needs to know what to save, as in state=[net, optimizer].")
    data = _Data(dataset, int(epochs))
    training = trainings.of_this_process()
    _open_loop.close()
    if training is None or training.is_in_a_loop:
        return enumerate((batch for epoch in range(data.epochs) for batch in data.of_epoch(epoch)), 1)
    return _saved_steps(training, data, owners)


class _Data:
    def __init__(self, dataset: Any, epochs: int) -> None:
        self.dataset, self.epochs = dataset, epochs
        self.is_pipeline = hasattr(dataset, "create_tuple_iterator")  # MindSpore's
        self.length: int | None = None
        with contextlib.suppress(TypeError):  # a stream has no length
            self.length = dataset.get_dataset_size() if self.is_pipeline else len(dataset)
        if not self.is_pipeline and hasattr(dataset, "__next__"):
            raise UsageError("job.steps cannot go back in an iterator. Give it the data set or the loader.")
        self._pipeline: Iterable[Any] | None = None

    def of_epoch(self, epoch: int, index: int = 0) -> Iterable[Any]:
        if not self.is_pipeline:
            if self.epochs > 1:  # else the script has its own loop over the epochs
                seeking.set_epoch(self.dataset, epoch)
            return seeking.in_epoch(self.dataset, index)
        if self._pipeline is None:
            self._pipeline = seeking.in_pipeline(
                self.dataset, lambda: self.dataset.create_tuple_iterator(num_epochs=self.epochs), epoch, index
            )
        assert self._pipeline is not None
        return self._pipeline


def _saved_steps(
    training: trainings.Training, data: _Data, owners: Sequence[Any]
) -> Iterator[tuple[int, Any]]:
    shape = trainings.Shape(int(os.environ.get("RANK_SIZE", "1")), data.length, 0, data.epochs)
    if not training.begin(owners, shape, data.dataset):
        return
    if getattr(data.dataset, "persistent_workers", False):
        session.warn(
            "with persistent_workers, the data's order and augmentation differ after a restart. Turn that "
            "option off for an exact result."
        )
    at = training.at
    must_rehearse = training.must_restore and shape.ranks > 2 and any(map(_is_ddp, owners))
    with contextlib.ExitStack() as stack:
        _open_loop.push(stack)
        stack.enter_context(training.looping())
        stack.enter_context(teller.announcing())
        teller.begin(
            at.step, at.step - at.done + data.epochs * data.length if data.length else 0, data.length
        )
        while at.epoch < data.epochs:
            batches = _opened(training, data)
            for batch in batches:
                teller.enter(at.step + 1)
                if must_rehearse:
                    must_rehearse, random_states = False, randomness.states(data.dataset)
                    yield at.done + 1, copy.deepcopy(batch)
                    training.restore_again()
                    randomness.restore(random_states, data.dataset)
                yield at.done + 1, batch
                if training.at is not at:
                    raise UsageError(
                        "one loop of job.steps cannot be within another. Let the inner one be plain."
                    )
                training.count(1)
                teller.reach(at.step)
                if at.index != data.length:
                    training.between_steps()
            at.epoch, at.index = at.epoch + 1, 0
            if at.epoch < data.epochs:  # only now, since a sampler may draw numbers as it ends
                training.between_steps()
        training.end()


def _is_ddp(owner: Any) -> bool:
    """In a process's first step, DDP sums the gradients in another order, which shows from three ranks on.

    So after a restart that step is made twice, and only the second time counts.
    """
    return hasattr(owner, "_has_rebuilt_buckets") and not owner._has_rebuilt_buckets


def _opened(training: trainings.Training, data: _Data) -> Iterable[Any]:
    """The rest of the epoch, with the state restored if that is still to do."""
    at = training.at
    if training.must_restore and (data.is_pipeline or at.index):
        batches = data.of_epoch(at.epoch, at.index)
        training.restore(
            but_for=randomness.used_since(training.opened_with, data.dataset) if data.is_pipeline else ()
        )
        return batches
    if training.must_restore:
        training.restore()
    if not (data.is_pipeline and at.epoch):
        training.opened_with = randomness.states(data.dataset)
    return data.of_epoch(at.epoch)
