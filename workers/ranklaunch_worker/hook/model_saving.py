"""`checkpoints.every` for an unchanged script: saving and restoring a call of `Model.train` or `Model.fit`.

Both happen as a step begins, before the script's own callbacks. So whatever those do again at the start of
a resumed training or epoch is overwritten with the saved state.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any

import mindspore as ms

from ranklaunch_worker.saving import randomness, seeking
from ranklaunch_worker.saving import training as trainings
from ranklaunch_worker.session import UsageError
from ranklaunch_worker.true_steps import teller


def train(training: trainings.Training, original: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    call.apply_defaults()
    given = call.arguments
    model, dataset, first_epoch = given["self"], given["train_dataset"], given["initial_epoch"]
    if training.is_in_a_loop:
        return original(*call.args, **call.kwargs)
    if seeking.can_jump(dataset) and dataset.get_init_step():
        raise trainings.resumes_by_itself()
    is_sunk = given["dataset_sink_mode"] and ms.get_context("device_target") != "CPU"  # there it is ignored
    if is_sunk and not seeking.can_jump(dataset):
        raise UsageError(
            f"checkpoints.every cannot resume sink mode on MindSpore {ms.__version__}. Pass "
            "dataset_sink_mode=False, or use checkpoints.watch with the script's own checkpoints."
        )
    length = given["sink_size"] if is_sunk and given["sink_size"] > 0 else dataset.get_dataset_size()
    shape = trainings.Shape(
        int(os.environ.get("RANK_SIZE", "1")), length, first_epoch, given["epoch"] - first_epoch
    )
    owners = [model._network, model.train_network, model._loss_scale_manager, *given["callbacks"]]
    if not training.begin(owners, shape, dataset):
        return None

    at, saving = training.at, _Saving(training, shape, is_sunk)
    given["initial_epoch"] += at.epoch
    given["callbacks"].insert(0, saving)
    if not training.must_restore:
        training.opened_with = randomness.states(dataset)
    elif is_sunk:  # the card reads the data itself, so the replay can be neither timed nor given up
        seeking.jump(dataset, at.done, is_exact=at.seconds <= seeking.LONGEST_REPLAY)
    else:
        vars(dataset)["create_tuple_iterator"] = saving.seeker(dataset)
    with training.looping():
        teller.begin(at.step, at.step - at.done + shape.epochs * length, length)
        result = original(*call.args, **call.kwargs)
        training.end(is_early=saving.was_asked_to_stop)
    if is_sunk:
        dataset.set_init_step(0)
    return result


class _Saving(ms.train.Callback):
    was_asked_to_stop = False  # by one of the script's callbacks

    def __init__(self, training: trainings.Training, shape: trainings.Shape, is_sunk: bool) -> None:
        super().__init__()
        self._training, self._shape, self._is_sunk = training, shape, is_sunk
        self._of_the_pipeline: Iterable[str] | None = None  # its random generators

    def seeker(self, dataset: Any) -> Callable[..., Any]:
        """Stands in for `create_tuple_iterator`, once."""

        def open_and_seek(*args: Any, **kwargs: Any) -> Any:
            del vars(dataset)["create_tuple_iterator"]
            at = self._training.at
            if 0 < kwargs.get("num_epochs", 0) < self._shape.epochs:  # MindSpore 2.0 counts only those left
                kwargs["num_epochs"] = self._shape.epochs
            iterator = seeking.in_pipeline(
                dataset, lambda: dataset.create_tuple_iterator(*args, **kwargs), at.epoch, at.index
            )
            self._of_the_pipeline = randomness.used_since(self._training.opened_with, dataset)
            return iterator

        return open_and_seek

    def on_train_begin(self, run_context: Any) -> None:
        state = run_context.original_args()
        state.cur_step_num, state.epoch_num = self._training.at.done, self._shape.epochs

    def on_train_step_begin(self, run_context: Any) -> None:
        training, state = self._training, run_context.original_args()
        if training.must_restore:
            if "auto" in ms.get_auto_parallel_context("parallel_mode"):  # compiling cuts the parameters up
                state.train_network.compile(*state.train_dataset_element)
            if self._of_the_pipeline is None:
                self._of_the_pipeline = randomness.used_since(training.opened_with, state.train_dataset)
            training.restore(but_for=self._of_the_pipeline)
        if not (self._is_sunk and training.at.index):  # a sunk epoch cannot begin in its middle
            training.between_steps()

    def on_train_step_end(self, run_context: Any) -> None:
        self._training.count(run_context.original_args().cur_step_num - self._training.at.done)
        teller.reach(self._training.at.step)

    def on_train_epoch_end(self, run_context: Any) -> None:
        at = self._training.at
        at.epoch, at.index = at.epoch + 1, 0

    def on_train_end(self, run_context: Any) -> None:
        self.was_asked_to_stop = run_context.get_stop_requested()
