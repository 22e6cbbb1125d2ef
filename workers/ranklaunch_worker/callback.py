"""Metrics and a clean stop for scripts that use `Model.train`."""

from __future__ import annotations

import numbers
from typing import Any

import mindspore

from ranklaunch_worker import checkpoints, session


class Callback(mindspore.train.Callback):
    """Reports the loss and `Model.fit`'s validation. Asked to stop, it saves the network first."""

    def __init__(self) -> None:
        super().__init__()
        self._steps_before = 0
        self._step = 0

    def on_train_begin(self, run_context: Any) -> None:
        state = run_context.original_args()
        session.total_steps(self._step + state.epoch_num * state.batch_num)
        self._steps_before = self._step  # a script may call `train` once for each epoch

    def on_train_step_end(self, run_context: Any) -> None:
        state = run_context.original_args()
        # By epoch, since `cur_step_num` ignores `initial_epoch`. With data sinking it leaps.
        step_in_epoch = (state.cur_step_num - 1) % state.batch_num + 1
        self._step = self._steps_before + (state.cur_epoch_num - 1) * state.batch_num + step_in_epoch
        loss = state.net_outputs
        if isinstance(loss, (tuple, list)):
            loss = loss[0]
        session.report(self._step, **({"loss": loss.asnumpy().mean()} if hasattr(loss, "asnumpy") else {}))
        if session.should_stop():
            with checkpoints.checkpoint(self._step) as folder:
                if session.keeps_checkpoints():
                    mindspore.save_checkpoint(state.train_network, str(folder / "model.ckpt"))
            run_context.request_stop()

    def on_eval_step_end(self, run_context: Any) -> None:
        session.phase("validating")

    def on_eval_end(self, run_context: Any) -> None:
        metrics = run_context.original_args().get("metrics") or {}
        scalars = {f"val/{name}": value for name, value in metrics.items() if isinstance(value, numbers.Real)}
        session.report(self._step, **scalars)
        session.phase("training")
