"""The vendors' tools, /dev and /sys. Whatever is missing or fails reads as empty."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path

from ranklaunch.text import numbers_in

DEV = Path("/dev")
PCI_DEVICES = Path("/sys/bus/pci/devices")
# A shell that ssh or a service starts often lacks these on its PATH.
USUAL_FOLDERS = (
    "/usr/local/bin",
    "/usr/local/sbin",
    "/usr/bin",
    "/usr/local/Ascend/driver/tools",
    "/usr/local/nvidia/bin",
)
TIME_LIMIT_S = 15.0


def run_tool(name: str, *arguments: str, env: Mapping[str, str]) -> str:
    """The tool's stdout, or "" if it is missing, fails or hangs."""
    folders = [folder for folder in (*env.get("PATH", "").split(os.pathsep), *USUAL_FOLDERS) if folder]
    program = shutil.which(name, path=os.pathsep.join(folders))
    if program is None:
        return ""
    try:
        process = subprocess.Popen(
            [program, *arguments],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # so that a wrapper script's children can be ended with it
        )
    except OSError:
        return ""
    try:
        output, _ = process.communicate(timeout=TIME_LIMIT_S)
    except subprocess.TimeoutExpired:
        return ""
    finally:
        if process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            # A tool stuck inside a broken driver survives even SIGKILL, so this wait has a limit too.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=1)
    return output.decode(errors="replace") if process.returncode == 0 else ""


def device_files(prefix: str) -> list[int]:
    """The numbers N of /dev/<prefix>N, in order."""
    try:
        names = os.listdir(DEV)
    except OSError:
        return []
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(prefix + "([0-9]+)", name)))


def cpus_near(bus_id: str) -> list[int]:
    match = re.fullmatch(r"([0-9a-f]+):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", bus_id.lower())
    if not match:
        return []
    # nvidia-smi pads the domain to eight digits, the kernel to four.
    device = PCI_DEVICES / f"{int(match[1], 16):04x}:{match[2]}"
    try:
        text = (device / "local_cpulist").read_text()
    except (OSError, ValueError):
        return []
    return numbers_in(text, below=1 << 16) or []
