"""Importing the framework as a rank would, and later becoming that rank in all that a script can see."""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import json
import os
import resource
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any

from ranklaunch_worker import hook, protocol, session
from ranklaunch_worker.standby import kernel

_LIB = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


class Spare:
    def __init__(self, setting: dict[str, Any]) -> None:
        self._setting = setting
        self._environment = kernel.first_environment()  # what Python and the import add to it stays
        self._printed = {1: b"", 2: b""}
        self._obstacle = ""
        self._hook = hook.Hook(in_spare=True)

    def load(self, to_fork: bool) -> None:
        # MindSpore notes both as it is imported, and hashes that script for its compile cache.
        sys.argv[:] = [self._setting["entry"]]
        sys.path.insert(0, self._setting["search_first"])
        if hidden := _hidden_module():
            self._obstacle = f"{hidden} has the name of a module that the standby has imported"
        try:
            with self._output_kept():
                for module in self._setting["modules"]:
                    importlib.import_module(module)
        except BaseException as error:  # the plain start will show it whole
            self._obstacle = f"the import raised {type(error).__name__}"
        if customisation := _site_customisation():
            self._obstacle = f"{customisation} must run in each rank"
        if to_fork and not self._obstacle and not _can_fork():
            self._obstacle = "the import starts threads, which a fork would lose"

    def become_rank(self, guard: socket.socket) -> Any:
        """Waits for a request. Returns the code to execute as `__main__`."""
        descriptors = socket.recv_fds(guard, 1, 3)[1]
        if not descriptors:
            os._exit(0)
        with guard, socket.socket(fileno=descriptors[0]) as supervisor, supervisor.makefile("rb") as lines:
            request = json.loads(lines.readline())
            if self._obstacle:
                supervisor.sendall(json.dumps({"plain": self._obstacle}).encode() + b"\n")
                os._exit(0)
            self._take_on(request)
            self._inherit(request)
            os.setsid()
            for number, descriptor in enumerate(descriptors[1:], start=1):
                os.dup2(descriptor, number)
                os.close(descriptor)
            # Until the supervisor has a pid, it meets any failure with a plain start.
            supervisor.sendall(json.dumps({"pid": os.getpid()}).encode() + b"\n")
            guard.sendall(b".")
        for number, printed in self._printed.items():
            os.write(number, printed)
        self._hook.begin()
        return _main_code(request["argv"][1 + (request["argv"][1] == "-u") :])

    def _take_on(self, request: dict[str, Any]) -> None:
        env = request["env"]
        for name in self._environment.keys() - env.keys():
            os.environ.pop(name, None)
        own = {name: value for name, value in env.items() if self._environment.get(name) != value}
        lib = env["PYTHONPATH"].partition(":")[0]
        os.environ.update(own | {"PYTHONPATH": os.environ["PYTHONPATH"].replace(_LIB, lib, 1)})
        sys.path[sys.path.index(_LIB)] = lib
        os.chdir(request["cwd"])
        sys.orig_argv = request["argv"]
        kernel.show_as(sys.orig_argv, own)
        session.channel = protocol.Channel(env[protocol.CHANNEL_VARIABLE])
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()  # or all forks would draw the same numbers
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.seed()
        # It is read at the import. MindSpore makes this same call under mpirun.
        if "DEVICE_ID" in env and (native := sys.modules.get("mindspore._c_expression")):
            native.MSContext.get_instance().set_param(native.ms_ctx_param.device_id, int(env["DEVICE_ID"]))

    def _inherit(self, request: dict[str, Any]) -> None:
        kernel.bind_to(request["cpus"])
        if request["umask"] is not None:
            os.umask(request["umask"])
        with contextlib.suppress(ValueError):  # above our own hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, request["open_files"])
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write(request["oom_score"])

    @contextlib.contextmanager
    def _output_kept(self) -> Iterator[None]:
        """What the import prints belongs in each rank's log."""
        files = {number: _nameless_file() for number in self._printed}
        for number, file in files.items():
            os.dup2(file, number)
        try:
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            for number, file in files.items():
                self._printed[number] = os.pread(file, os.fstat(file).st_size, 0)
                os.close(file)


def _nameless_file() -> int:
    """Conda's Pythons lack `os.memfd_create`, and `tempfile` imports names that a script may have too."""
    path = f"{os.path.dirname(_LIB)}/import-{os.getpid()}"
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
    os.unlink(path)
    return file


def _site_customisation() -> str | None:
    """The user's own start-up file, if there is one. A distribution's lies with the standard library."""
    folders = [folder for folder in sys.path[1:] if folder not in (_LIB, os.path.dirname(os.__file__))]
    for name in ("sitecustomize", "usercustomize"):
        if found := importlib.machinery.PathFinder.find_spec(name, folders):
            return found.origin
    return None


def _hidden_module() -> str | None:
    """A file of the user's that a fresh process could import, and this one no longer can."""
    for name in sorted({name.partition(".")[0] for name in sys.modules} - {"__main__", "ranklaunch_worker"}):
        found = importlib.machinery.PathFinder.find_spec(name, sys.path[:1])
        if found and found.origin:
            return found.origin
    return None


def _can_fork() -> bool:
    """A library that is ready for forks, such as OpenBLAS, ends its threads before the first."""
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    for _ in range(100):  # a joined thread is listed a moment longer
        if len(kernel.threads()) == 1:
            return True
        time.sleep(0.005)
    return False


def _main_code(arguments: list[str]) -> Any:
    """What the interpreter does with `-m MODULE ...` or `SCRIPT ...`."""
    if arguments[0] == "-m":
        sys.argv[:] = ["-m", *arguments[2:]]
        return f"__import__('runpy')._run_module_as_main({arguments[1]!r})"
    sys.argv[:] = arguments
    path = os.path.join(os.getcwd(), arguments[0])
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(sys.modules["__main__"]).update(__file__=path, __cached__=None, __loader__=loader)
    return compile(loader.get_data(path), path, "exec", dont_inherit=True)
