"""An unchanged script's calls of `Model.train` and `Model.fit`. Here their steps are counted."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ranklaunch_worker import session
from ranklaunch_worker.hook.mishaps import survived
from ranklaunch_worker.true_steps import teller


def watch(module: ModuleType) -> None:
    """For `mindspore.train`."""
    steps = type("LaunchSteps", (_Steps, module.Callback), {})
    for name in ("train", "fit"):
        setattr(module.Model, name, _with_callback(getattr(module.Model, name), steps))


def _with_callback(original: Callable[..., Any], steps: type[_Steps]) -> Callable[..., Any]:
    import inspect  # late, as a script may have a module of that name

    signature = inspect.signature(original)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        own = None
        with survived("counting the steps of Model.train"):
            call = signature.bind(*args, **kwargs)
            given = call.arguments.get("callbacks")
            own = list(given) if isinstance(given, (list, tuple)) else [] if given is None else [given]
        if own is None or teller.is_announcing or not all(hasattr(one, "on_train_begin") for one in own):
            return original(*args, **kwargs)
        call.arguments["callbacks"] = own
        reports = getattr(sys.modules.get("ranklaunch_worker.callback"), "Callback", ())
        with contextlib.ExitStack() as stack:
            if not any(isinstance(one, reports) for one in own):
                stack.enter_context(teller.announcing())
            if session.saves_for_the_script():
                from ranklaunch_worker.hook import model_saving
                from ranklaunch_worker.saving.training import of_this_process

                if training := of_this_process():
                    return model_saving.train(training, original, call)
            if teller.is_announcing:
                own.insert(0, steps())  # first, so before the step's lines
            return original(*call.args, **call.kwargs)

    return watched


class _Steps:
    _offset: int | None = None

    def on_train_epoch_begin(self, run_context: Any) -> None:
        if self._offset is not None:
            return
        self._offset = 0
        with survived("counting the steps of Model.train"):
            state = run_context.original_args()
            data = state.train_dataset
            length = state.batch_num if state.dataset_sink_mode else data.get_dataset_size()
            skipped = (state.cur_epoch_num - 1) * length  # by `initial_epoch`, which `cur_step_num` ignores
            start = max(teller.step, skipped)  # a script may call `train` once for each epoch
            step = max(start, getattr(data, "get_init_step", int)())
            self._offset = step - state.cur_step_num
            teller.begin(step, start + state.epoch_num * length, length)

    def on_train_step_end(self, run_context: Any) -> None:
        teller.reach(self._offset + run_context.original_args().cur_step_num)
