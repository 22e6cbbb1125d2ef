"""The true steps of an unchanged `Model.train` script, which its text gives rarely or not at all.

Output and messages reach the launcher by different ways. So each printed line is announced with its
step, by a checksum. No tensor is touched.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ranklaunch_worker import session
from ranklaunch_worker.hook.mishaps import survived

_LINES_A_STEP = 50  # a flood is not announced
_LONGEST_LINE = 10_000


def watch(module: ModuleType) -> None:
    """For `mindspore.train`."""
    steps = type("LaunchSteps", (_Steps, module.Callback), {})()
    for name in ("train", "fit"):
        setattr(module.Model, name, _with_callback(getattr(module.Model, name), steps))


def _with_callback(original: Callable[..., Any], steps: _Steps) -> Callable[..., Any]:
    import inspect  # late, as a script may have a module of that name

    signature = inspect.signature(original)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            with survived("counting the steps of Model.train"):
                call = signature.bind(*args, **kwargs)
                given = call.arguments.get("callbacks")
                own = list(given) if isinstance(given, (list, tuple)) else [] if given is None else [given]
                ours = getattr(sys.modules.get("ranklaunch_worker.callback"), "Callback", ())
                is_plain = all(hasattr(one, "on_train_begin") and not isinstance(one, ours) for one in own)
                if is_plain and not steps.is_counting:
                    stack.enter_context(steps.counting())
                    call.arguments["callbacks"] = [steps, *own]  # first, so before the step's lines
                    args, kwargs = call.args, call.kwargs
            return original(*args, **kwargs)

    return watched


class _Steps:
    is_counting = False
    _step = _offset = _lines = 0
    _has_begun = False

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        streams = [
            stream
            for stream in (sys.__stdout__, sys.__stderr__)
            if hasattr(stream, "__dict__") and "write" not in vars(stream)
        ]
        for stream in streams:
            vars(stream)["write"] = self._announcing(stream)
        self.is_counting, self._has_begun = True, False
        try:
            yield
        finally:
            self.is_counting = False
            for stream in streams:
                vars(stream).pop("write", None)
            with contextlib.suppress(OSError):
                session.phase("continuing")  # what follows, such as an evaluation, shows no steps

    def on_train_epoch_begin(self, run_context: Any) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        with survived("counting the steps of Model.train"):
            state = run_context.original_args()
            data = state.train_dataset
            length = state.batch_num if state.dataset_sink_mode else data.get_dataset_size()
            skipped = (state.cur_epoch_num - 1) * length  # by `initial_epoch`, which `cur_step_num` ignores
            start = max(self._step, skipped)  # a script may call `train` once for each epoch
            self._step = max(start, getattr(data, "get_init_step", int)())
            self._offset = self._step - state.cur_step_num
            _send(step=self._step, total=start + state.epoch_num * length, epoch_length=length)

    def on_train_step_end(self, run_context: Any) -> None:
        self._step, self._lines = self._offset + run_context.original_args().cur_step_num, 0
        _send(step=self._step)

    def _announcing(self, stream: Any) -> Callable[[str], Any]:
        import zlib

        original, open_line = stream.write, ""

        def write(text: str) -> Any:
            nonlocal open_line
            if isinstance(text, str) and self._step and self._lines < _LINES_A_STEP:
                *lines, rest = (open_line + text).replace("\r", "\n").split("\n")
                open_line = rest[:_LONGEST_LINE]
                for line in filter(None, lines[:_LINES_A_STEP]):
                    self._lines += 1
                    _send(step=self._step, line=zlib.crc32(line.encode(errors="replace")))
            return original(text)

        return write


def _send(**fields: int) -> None:
    with contextlib.suppress(OSError, TypeError):  # a full disk, or a count that is not a plain number
        session.send("model_step", **fields)
