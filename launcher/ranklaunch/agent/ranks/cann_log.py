"""CANN's own log of a rank that has failed. It often holds the cause of which Python saw only the end."""

import contextlib
import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

_LONGEST_LINE = 1000


def collect(env: Mapping[str, str], cwd: str, pids: Collection[int], since: float) -> str:
    """Copies its files among the rank's outputs, and returns their first error."""
    work = env.get("ASCEND_WORK_PATH")
    usual = f"{work}/log" if work else f"{env.get('HOME') or os.path.expanduser('~')}/ascend/log"
    root, first = Path(cwd, env.get("ASCEND_PROCESS_LOG_PATH") or usual), ""
    folders = ("debug/plog", "plog", "debug/device-*", "device-*")  # older versions have no debug/
    for file in (
        f for folder in folders for pid in pids for f in sorted(root.glob(f"{folder}/*-{pid}_*.log"))
    ):
        with contextlib.suppress(OSError):
            if file.stat().st_mtime < since:  # of another process with that pid
                continue
            with open(file, errors="replace") as lines:
                first = first or next((line for line in lines if line.startswith("[ERROR]")), "")
            (kept := Path(env["LAUNCH_OUTPUT_DIR"], "cann")).mkdir(exist_ok=True)
            shutil.copyfile(file, kept / file.name)
    return first.strip()[:_LONGEST_LINE]
