"""Learning why the interpreter is leaving, before it has left.

A failing rank must be reported at once and must not wait for its peers, yet `atexit` handlers are
not told the exit code, and a framework's own shutdown can block for a long time.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from ranklaunch_worker.session import UsageError

Failure = dict[str, Any]
_KEPT_AT_EACH_END = 10_000  # characters of a long error


class ExitWatch:
    def __init__(self, on_failure: Callable[[Failure], None], in_spare: bool = False) -> None:
        self._on_failure, self._in_spare = on_failure, in_spare
        self._failed = False
        self._previous_hook = sys.excepthook
        sys.excepthook = self._excepthook
        _watch_system_exit(self.requested)

    def failed(self) -> bool:
        """For use at exit. It also catches an exception that went to the script's own hook."""
        error = getattr(sys, "last_value", None)
        if error is not None and not self._failed and _ended_the_program(error):
            self._raised(error)
        return self._failed

    def refuse(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)
        self._fail({"code": 2, "message": message, "traceback": "", "exception": "UsageError"})

    def _excepthook(self, kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        if _is_inside_the_program():  # a script may call the hook itself, to log an error that it handled
            self._previous_hook(kind, error, at)
            return
        if isinstance(error, UsageError):
            self.refuse(str(error))
            sys.exit(2)
        self._previous_hook(kind, error, self._programs_frames(error))
        self._raised(error)

    def _raised(self, error: BaseException) -> None:
        import traceback

        name = type(error).__name__
        text = "".join(traceback.format_exception(type(error), error, self._programs_frames(error)))
        message = f"{name}: {error}".strip().removesuffix(":")
        self._fail({"code": 1, "message": _cut(message), "traceback": _cut(text), "exception": name})

    def _programs_frames(self, error: BaseException) -> TracebackType | None:
        """Cuts the frames from which a standby's spare ran the program."""
        at = error.__traceback__
        while self._in_spare and at and at.tb_frame.f_code.co_filename == "<string>":
            at = at.tb_next
        error.__traceback__ = at
        return at

    def requested(self, code: object) -> None:
        if isinstance(code, int):
            if code % 256:
                self._fail({"code": code % 256, "message": "", "traceback": "", "exception": ""})
        elif code is not None:
            self._fail({"code": 1, "message": _cut(str(code)), "traceback": "", "exception": ""})

    def _fail(self, failure: Failure) -> None:
        if not self._failed:
            self._failed = True
            self._on_failure(failure)


def _cut(text: str) -> str:
    return (
        text
        if len(text) <= 2 * _KEPT_AT_EACH_END
        else f"{text[:_KEPT_AT_EACH_END]}\n…\n{text[-_KEPT_AT_EACH_END:]}"
    )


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
    """Notice when the interpreter reads the code of a SystemExit.

    The class itself is changed. A subclass in its place would not catch the ones that C code raises.
    """
    [members] = gc.get_referents(vars(SystemExit))
    stored_code = members["code"]

    def read_code(error: BaseException) -> object:
        code = stored_code.__get__(error)
        if sys._getframe().f_back is None:  # no Python caller: nothing caught it
            on_exit(code)
        return code

    def leave(status: object = None, /) -> NoReturn:
        raise SystemExit() if status is None else SystemExit(status)  # the original makes no instance

    members["code"] = property(read_code, stored_code.__set__)
    sys._clear_type_cache()
    vars(sys)["exit"] = leave
