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
    def __init__(self, on_failure: Callable[[Failure], None]) -> None:
        self._on_failure = on_failure
        self._failed = False
        self._previous_hook = sys.excepthook
        sys.excepthook = self._excepthook
        _watch_system_exit(self._exit_requested)

    def failed(self) -> bool:
        """For use at exit. It also catches an exception that went to the script's own hook."""
        error = getattr(sys, "last_value", None)
        if error is not None and not self._failed:
            self._raised(error)
        return self._failed

    def _excepthook(self, kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        if isinstance(error, UsageError):
            print(error, file=sys.stderr)
            self._fail({"code": 2, "message": str(error), "traceback": "", "exception": "UsageError"})
            sys.exit(2)
        self._previous_hook(kind, error, at)
        self._raised(error)

    def _raised(self, error: BaseException) -> None:
        import traceback

        name = type(error).__name__
        text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        message = f"{name}: {error}".strip().removesuffix(":")
        self._fail({"code": 1, "message": message[:4000], "traceback": text[-20000:], "exception": name})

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
