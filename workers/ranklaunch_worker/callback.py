"""Metrics and a clean stop for scripts that use `Model.train`."""

from __future__ import annotations

import numbers
import time
from typing import Any

import mindspore

from ranklaunch_worker import checkpoints, session


class Callback(mindspore.train.Callback):
    """Reports the loss, the wait for data and `Model.fit`'s validation. Asked to stop, it saves first.

    Put it last: what later callbacks do at the end of a step counts as waiting for data.
    """

    def __init__(self) -> None:
        super().__init__()
        self._steps_before = 0
        self._step = 0
        self._asked_for_data = self._got_data = time.perf_counter()

    def on_train_begin(self, run_context: Any) -> None:
        state = run_context.original_args()
        session.total_steps(self._step + state.epoch_num * state.batch_num)
        self._steps_before = self._step  # a script may call `train` once for each epoch

    def on_train_epoch_begin(self, run_context: Any) -> None:
        self._asked_for_data = time.perf_counter()

    def on_train_step_begin(self, run_context: Any) -> None:
        self._got_data = time.perf_counter()

    def on_train_step_end(self, run_context: Any) -> None:
        state = run_context.original_args()
        # By epoch, since `cur_step_num` ignores `initial_epoch`. With data sinking it leaps.
        step_in_epoch = (state.cur_step_num - 1) % state.batch_num + 1
        self._step = self._steps_before + (state.cur_epoch_num - 1) * state.batch_num + step_in_epoch
        loss = state.net_outputs
        if isinstance(loss, (tuple, list)):
            loss = loss[0]
        values = {"loss": loss.asnumpy().mean()} if hasattr(loss, "asnumpy") else {}
        # A sunk data set is read inside the step. The exchange with the peers always is, which is why
        # there is no compute_cost.
        if not state.dataset_sink_mode:
            values["reader_cost"] = self._got_data - self._asked_for_data
        session.report(self._step, **values)
        if not session.is_saved_by_us and session.should_stop():
            with checkpoints.checkpoint(self._step) as folder:
                if session.keeps_checkpoints():
                    mindspore.save_checkpoint(state.train_network, str(folder / "model.ckpt"))
            run_context.request_stop()
        self._asked_for_data = time.perf_counter()

    def on_eval_step_end(self, run_context: Any) -> None:
        session.phase("validating")

    def on_eval_end(self, run_context: Any) -> None:
        metrics = run_context.original_args().get("metrics") or {}
        scalars = {f"val/{name}": value for name, value in metrics.items() if isinstance(value, numbers.Real)}
        session.report(self._step, **scalars)
        session.phase("training")
