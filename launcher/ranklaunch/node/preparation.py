"""Once for each node: the spec's `setup`, and the Python that the ranks will use."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from pathlib import Path

import psutil

from ranklaunch.errors import LaunchError
from ranklaunch.node.process import run_to_end

_SHELL_STATE = ("_", "PWD", "OLDPWD", "SHLVL")


def inherited_environment() -> dict[str, str]:
    """The environment in which Ray was started here, before Ray changed it for this worker."""
    try:
        raylet = next(parent for parent in psutil.Process().parents() if parent.name() == "raylet")
        environment = raylet.environ()
    except (psutil.Error, StopIteration):
        environment = dict(os.environ)
    return {name: value for name, value in environment.items() if not name.startswith("RAY_")}


async def run_setup(
    setup: str, env: dict[str, str], workdir: str, scratch: Path, seconds: float
) -> dict[str, str]:
    """The environment that the script leaves."""
    dump = scratch / "environment"
    # A trap, so that `exit 0` still hands it over. No `set -e`: vendors' scripts do not survive it.
    save = f"status=$?; set +x; {shutil.which('env') or 'env'} -0 > {shlex.quote(str(dump))}; exit $status"
    code, output = await run_to_end(
        ["bash", "-c", f"trap {shlex.quote(save)} EXIT; {setup}"], env, workdir, seconds
    )
    if code != 0 or not dump.exists():
        what = f"exited with code {code}" if code else "replaced its shell or its EXIT trap"
        if code is None:
            what = f"did not end within {seconds:g} s (timeouts.start)"
        shown = "\n".join(f"    {line}" for line in output.splitlines()[-200:]) or "    (none)"
        raise LaunchError(
            f"setup {what}, so nothing was started. Mend it and launch again. Its output:\n{shown}"
        )
    entries = (os.fsdecode(entry).partition("=") for entry in dump.read_bytes().split(b"\0") if entry)
    dump.unlink()
    return {name: value for name, _, value in entries if name not in _SHELL_STATE}


def choose_python(named: str | None, path_before: str, path_after: str, launchers: str) -> str:
    """The spec's, else the one that `setup` put on PATH, else the launcher's own."""
    if named:
        if found := shutil.which(named, path=path_after):
            return os.path.abspath(found)
        raise LaunchError(
            f"python: {named} is not an executable file. Name an interpreter that every node has."
        )
    if path_after != path_before:
        for name in ("python", "python3"):
            found = shutil.which(name, path=path_after)
            if found and found != shutil.which(name, path=path_before):
                return os.path.abspath(found)
    return launchers if os.access(launchers, os.X_OK) else sys.executable


def folder_with_python(python: str, scratch: Path) -> str:
    """A folder to put first on PATH, so that a bare `python` is this one."""
    folder = Path(python).parent
    if (folder / "python").exists() and (folder / "python").samefile(python):
        return str(folder)
    # Scripts, not links: through a link, Python would not find its virtual environment.
    shims = scratch / "bin"
    shims.mkdir(exist_ok=True)
    for name in ("python", "python3"):
        (shims / name).write_text(f'#!/bin/sh\nexec {shlex.quote(python)} "$@"\n')
        (shims / name).chmod(0o700)
    return str(shims)
