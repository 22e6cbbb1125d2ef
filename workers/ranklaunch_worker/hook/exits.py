"""Learning why the interpreter is leaving, before it has left.

A failing rank must be reported at once and must not wait for its peers, yet `atexit` handlers are
not told the exit code, and a framework's own shutdown can block for a long time.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from ranklaunch_worker.session import UsageError

Failure = dict[str, Any]


class ExitWatch:
    def __init__(self, on_failure: Callable[[Failure], None], in_spare: bool = False) -> None:
        self._on_failure, self._in_spare = on_failure, in_spare
        self._failed = False
        self._previous_hook = sys.excepthook
        sys.excepthook = self._excepthook
        _watch_system_exit(self._exit_requested)

    def failed(self) -> bool:
        """For use at exit. It also catches an exception that went to the script's own hook."""
        error = getattr(sys, "last_value", None)
        if error is not None and not self._failed and _ended_the_program(error):
            self._raised(error)
        return self._failed

    def _excepthook(self, kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        if _is_inside_the_program():  # a script may call the hook itself, to log an error that it handled
            self._previous_hook(kind, error, at)
            return
        if isinstance(error, UsageError):
            print(error, file=sys.stderr)
            self._fail({"code": 2, "message": str(error), "traceback": "", "exception": "UsageError"})
            sys.exit(2)
        self._previous_hook(kind, error, self._programs_frames(error))
        self._raised(error)

    def _raised(self, error: BaseException) -> None:
        import traceback

        name = type(error).__name__
        text = "".join(traceback.format_exception(type(error), error, self._programs_frames(error)))
        message = f"{name}: {error}".strip().removesuffix(":")
        self._fail({"code": 1, "message": message[:4000], "traceback": text[-20000:], "exception": name})

    def _programs_frames(self, error: BaseException) -> TracebackType | None:
        """Cuts the frames from which a standby's spare ran the program."""
        at = error.__traceback__
        while self._in_spare and at and at.tb_frame.f_code.co_filename == "<string>":
            at = at.tb_next
        error.__traceback__ = at
        return at

    def _exit_requested(self, code: object) -> None:
        if isinstance(code, int):
            if code % 256:
                self._fail({"code": code % 256, "message": "", "traceback": "", "exception": ""})
        elif code is not None:
            self._fail({"code": 1, "message": str(code)[:4000], "traceback": "", "exception": ""})

    def _fail(self, failure: Failure) -> None:
        if not self._failed:
            self._failed = True
            self._on_failure(failure)


_OUTERMOST = ("<module>", "_run_module_as_main", "_bootstrap")


def _is_inside_the_program() -> bool:
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_name in _OUTERMOST


def _ended_the_program(error: BaseException) -> bool:
    """Test runners and debuggers set `sys.last_value` too."""
    top = error.__traceback__.tb_frame if error.__traceback__ else None
    return (
        top is not None
        and top.f_code.co_name in _OUTERMOST
        and top.f_globals["__name__"] in ("__main__", "runpy")
    )


def _watch_system_exit(on_exit: Callable[[object], None]) -> None:
    """Put a subclass in SystemExit's place that notices when the interpreter reads its code."""
    original = builtins.SystemExit
    stored_code = original.__dict__["code"]

    def read_code(error: BaseException) -> object:
        code = stored_code.__get__(error)
        if sys._getframe().f_back is None:  # no Python caller: nothing caught it
            on_exit(code)
        return code

    members = {"__module__": "builtins", "code": property(read_code, stored_code.__set__)}
    watched = type("SystemExit", (original,), members)

    def leave(status: object = None, /) -> NoReturn:
        raise watched() if status is None else watched(status)

    vars(builtins)["SystemExit"] = watched
    vars(sys)["exit"] = leave
