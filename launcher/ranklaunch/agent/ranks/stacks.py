"""The Python stack of a live process, even one that is blocked in native code."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import sysconfig
from pathlib import Path

import psutil

from ranklaunch.agent.ranks.process import run_to_end
from ranklaunch.wire.requests import Stack
from ranklaunch_worker import protocol

_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


async def stack_of(pid: int, channel: protocol.Channel) -> Stack:
    try:
        root = psutil.Process(pid)
        # Behind a shell, the Python process is a descendant.
        family = [root, *root.children(recursive=True)]
        process = next((member for member in family if channel.stacks(member.pid).exists()), root)
        suspended = psutil.STATUS_STOPPED in (root.status(), process.status())
    except psutil.Error:
        return Stack()
    frames = await _from_py_spy(process.pid)
    if not frames and not suspended:
        frames = await _from_hook(process.pid, channel.stacks(process.pid))
    return Stack(frames, suspended)


async def _from_py_spy(pid: int) -> list[str]:
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if (py_spy := shutil.which("py-spy", path=search_path)) is None:
        return []
    _, output = await run_to_end([py_spy, "dump", "--json", "--nonblocking", "--pid", str(pid)], {}, "/", 3)
    with contextlib.suppress(ValueError, LookupError):
        threads = json.loads(output)
        main = next((thread for thread in threads if thread["os_thread_id"] == pid), threads[-1])
        return [f"{frame['name']} ({frame['filename']}:{frame['line']})" for frame in main["frames"]]
    return []


async def _from_hook(pid: int, dump: Path) -> list[str]:
    """For nodes without py-spy, or without the right to trace: the start-up hook dumps on a signal."""
    try:
        before = dump.stat().st_size
        caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())
        if not caught or not int(caught[1], 16) >> (protocol.STACKS_SIGNAL - 1) & 1:
            return []  # it has become another program, which the signal would kill
        os.kill(pid, protocol.STACKS_SIGNAL)
        text = ""
        for _ in range(15):
            await asyncio.sleep(0.1)
            previous, text = text, dump.read_bytes()[before:].decode(errors="replace")
            if text and text == previous:
                break
    except OSError:
        return []
    main_thread = text.strip().rpartition("\n\n")[2]
    return [f"{name} ({file}:{line})" for file, line, name in _DUMPED_FRAME.findall(main_thread)]
