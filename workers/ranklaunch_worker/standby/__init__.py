"""A process that imports the framework ahead of the ranks, so that no start or restart waits for it.

For each rank there is a pair: a spare, which becomes the rank, and its parent, which becomes the guard.
On CPU the import happens once, here, and the pairs are forked from that. What a fork does to a card's
runtime is unknown, so with cards the pairs are forked first and each spare imports for itself.

A supervisor connects and hands over a guard's socket and two output pipes. Whenever something is amiss
these are closed unused, and it starts the rank plainly.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import sys
from typing import Any

from ranklaunch_worker.protocol import SCHEDULER
from ranklaunch_worker.standby import kernel
from ranklaunch_worker.standby.spare import Spare

_REFILL_SECONDS = 30  # so that new spares' imports do not slow the start that used up the old ones


def serve() -> Any:
    """Returns only in a process that has become a rank, with the code that it is to execute."""
    setting = json.loads(sys.argv[1])
    _reset_signals()
    _die_with_owner(setting["lifeline"])
    spare = Spare(setting)
    if not setting["spares"]:
        spare.load(to_fork=True)
    link, slot = _keep_pairs(setting)
    spare_link = _become_guard_of_a_spare(link, setting)
    if setting["spares"]:
        if cpus := setting["spares"][slot]:  # first, since libraries size their thread pools as they load
            kernel.bind_to(cpus)
        spare.load(to_fork=False)
    return spare.become_rank(spare_link)


def _reset_signals() -> None:
    """As a guard leaves them to a plain rank, whatever Ray or nohup did to the owner's."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGIO):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _die_with_owner(lifeline: int) -> None:
    """SIGIO ends us when the pipe closes, even in the middle of the import."""
    os.set_inheritable(lifeline, False)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([lifeline], [], [], 0)[0]:
        os._exit(0)


def _keep_pairs(setting: dict[str, Any]) -> tuple[socket.socket, int]:
    """Passes each caller to the pair of its slot. Returns only in a new pair: its link to us and its slot."""
    listener = socket.socket(fileno=setting["listener"])
    slots = [SCHEDULER, *range(len(setting["spares"]) - 1)] if setting["spares"] else []
    waiting: dict[int, socket.socket] = {}
    wanted = slots
    descriptors: list[int] = []
    while True:
        for slot in set(wanted) - set(waiting):
            waiting[slot], theirs = socket.socketpair()
            if _fork_detached():
                for inherited in (listener, *waiting.values()):
                    inherited.close()
                _close([setting["lifeline"], *descriptors])
                return theirs, slot
            theirs.close()
        if descriptors:
            with waiting.pop(wanted[0]) as pair, contextlib.suppress(OSError):  # a pair that died
                socket.send_fds(pair, [b"."], descriptors)
            _close(descriptors)
        if select.select([listener], [], [], _REFILL_SECONDS)[0]:
            with listener.accept()[0] as caller:
                number, descriptors, _, _ = socket.recv_fds(caller, 16, 3)
            wanted = [int(number)] if descriptors else []
        else:
            wanted, descriptors = slots if setting["refills"] else [], []


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _fork_detached() -> bool:
    """True in the new process. As no child of ours, it needs no reaping and does not share our fate."""
    if child := os.fork():
        os.waitpid(child, 0)
        return False
    if os.fork():
        os._exit(0)
    os.setsid()
    return True


def _become_guard_of_a_spare(link: socket.socket, setting: dict[str, Any]) -> socket.socket:
    """Returns only in the spare, with its link to the guard."""
    kernel.adopt_orphans()  # lasts through the exec below
    ours, theirs = socket.socketpair()
    if not (spare := os.fork()):
        kernel.die_with_parent()
        link.close()
        ours.close()
        return theirs
    try:
        theirs.close()
        descriptors = socket.recv_fds(link, 1, 3)[1]
        if len(descriptors) == 3:
            socket.send_fds(ours, [b"."], descriptors)
            for number, descriptor in enumerate(descriptors):
                os.dup2(descriptor, number)
                os.close(descriptor)
            hang_up = select.poll()
            hang_up.register(0, select.POLLRDHUP)
            hang_up.register(ours, select.POLLIN)
            if ours.fileno() in dict(hang_up.poll()) and ours.recv(1):
                # It is the launcher's Python, which the ranks' libraries might break.
                env = {name: os.environ[name] for name in os.environ if not name.startswith("LD_")}
                os.execve(
                    setting["guard"][0], [*setting["guard"], str(spare)], env | setting["guards_linking"]
                )
        os.kill(spare, signal.SIGKILL)
        os.waitpid(spare, 0)
    finally:
        os._exit(0)
