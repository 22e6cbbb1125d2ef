"""What the hook adds in `launch drill`: samples of the weights, a slower pace, and no writing elsewhere."""

from __future__ import annotations

import errno
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from ranklaunch_worker import protocol, session
from ranklaunch_worker.hook.mishaps import survived

_TENSORS, _VALUES_OF_EACH = 8, 16
_PAUSE_SECONDS = 0.02  # so that the quickest job cannot end before it is struck
_MOST_PAUSES = 5000
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_CHANGED_PATHS = {  # the arguments that name them, by Python's audit event
    "os.mkdir": (0,),
    "os.remove": (0,),
    "os.rmdir": (0,),
    "os.truncate": (0,),
    "shutil.rmtree": (0,),
    "os.rename": (0, 1),
    "os.link": (1,),
    "os.symlink": (1,),
}


class Drill:
    def __init__(self, channel: protocol.Channel, weights: Callable[[], Sequence[Any]]) -> None:
        self._weights, self._sample, self._pauses = weights, [0.0], 0
        self._pid, self._is_looking = os.getpid(), False
        scratch, home = channel.folder.parent, os.path.expanduser("~")
        os.environ["TMPDIR"] = str(scratch)
        if tempfile := sys.modules.get("tempfile"):
            vars(tempfile)["tempdir"] = None
        copy = os.environ[protocol.DRILL_VARIABLE]
        places = (scratch, copy, "/dev", "/proc", f"{home}/ascend")
        self._allowed = (*(f"{os.path.realpath(place)}/" for place in places), f"{os.path.realpath(home)}/.")
        sys.addaudithook(self._audit)
        session.on_step = self.look
        for stream in (sys.__stdout__, sys.__stderr__):
            vars(stream)["write"] = self._looking_after(stream)

    def look(self) -> None:
        """Whenever the script shows a sign of a step."""
        is_main = os.getpid() == self._pid and threading.current_thread() is threading.main_thread()
        if self._is_looking or not is_main:
            return
        self._is_looking, sample = True, []
        with survived("sampling the weights"):
            weights = self._weights()
            sample = [x for one in weights[:: len(weights) // _TENSORS + 1] for x in _sample_of(one)]
        self._is_looking = False
        if sample and sample != self._sample:
            self._sample = sample
            session.send("weights", sample=sample)
        if self._pauses < _MOST_PAUSES:
            self._pauses += 1
            time.sleep(_PAUSE_SECONDS)

    def check_write(self, path: Any, follows_links: bool = True) -> None:
        if not isinstance(path, (str, bytes, os.PathLike)):
            return
        parent, name = os.path.split(os.path.abspath(os.fsdecode(path)))
        real = os.path.realpath(path if follows_links else parent)
        real = os.fsdecode(real) if follows_links else os.path.join(os.fsdecode(real), name)
        if not f"{real}/".startswith(self._allowed):
            raise PermissionError(errno.EACCES, protocol.DRILL_REFUSAL, real)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & _WRITING:
            self.check_write(arguments[0])
        for at in _CHANGED_PATHS.get(event, ()):
            self.check_write(arguments[at], follows_links=event == "os.truncate")

    def _looking_after(self, stream: Any) -> Callable[[str], Any]:
        original = stream.write

        def write(text: str) -> Any:
            written = original(text)
            if "\n" in text:
                self.look()
            return written

        return write


def _sample_of(weight: Any) -> list[float]:
    if getattr(weight, "has_init", False):  # reading would make it whole, where it is to be cut up
        return []
    if hasattr(weight, "asnumpy"):
        flat = weight.asnumpy().reshape(-1)
    else:
        flat = getattr(weight, "to_local", lambda: weight)().detach().reshape(-1)
    return [float(value) for value in flat[:: len(flat) // _VALUES_OF_EACH + 1]]
