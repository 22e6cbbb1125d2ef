"""Once for each node: the spec's `setup`, and the Python that the ranks will use."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import psutil

from ranklaunch.agent.ranks import shell
from ranklaunch.agent.ranks.process import run_to_end
from ranklaunch.errors import LaunchError
from ranklaunch.wire.requests import Prepare, Prepared

_SHELL_STATE = re.compile("_|PWD|OLDPWD|SHLVL|_launch_.*")
_REPORT = re.compile(rf"({shell.MARK}\d+\t\d+\t[^\t\n]*\t[^\t\n]*\n)")


def inherited_environment() -> dict[str, str]:
    """The environment in which Ray was started here, before Ray changed it for this worker."""
    try:
        raylet = next(parent for parent in psutil.Process().parents() if parent.name() == "raylet")
        environment = raylet.environ()
    except (psutil.Error, StopIteration):
        environment = dict(os.environ)
    if "RAY_LD_PRELOAD_ON_WORKERS" in environment and "jemalloc" in environment.get("LD_PRELOAD", ""):
        del environment["LD_PRELOAD"]  # Ray sets these two together, and only if the user has set none
    return {name: value for name, value in environment.items() if not name.startswith("RAY_")}


async def run_setup(request: Prepare, scratch: Path) -> Prepared:
    setup, env, workdir, seconds = request.setup or "", request.env, request.workdir, request.seconds
    dump = scratch / "environment"
    # A trap, so that `exit 0` still hands it over. No `set -e`: vendors' scripts do not survive it.
    save = f"{shutil.which('env') or 'env'} -0 > {shlex.quote(str(dump))}"
    save = f"_launch_code=$?; set +x; {save}; exit $_launch_code"
    # The reports go into the output, so that each follows the words of its command.
    start = f"exec 2>&1 199>&1; {shell.traps(scratch, '/dev/fd/199')}trap {shlex.quote(save)} EXIT; "
    code, output = await run_to_end(["bash", "-c", start + setup], env, workdir, seconds)
    pieces = _REPORT.split(output)
    problem = ""
    if code != 0 or not dump.exists():
        what = f"exited with code {code}" if code else "replaced its shell or its EXIT trap"
        if code is None:
            what = f"did not end within {seconds:g} s (timeouts.start)"
        shown = _last_lines("".join(pieces[::2]), 200) or "\n    (none)"
        problem = f"setup {what}, so nothing was started. Mend it and launch again. Its output:{shown}"
    dumped = dump.read_bytes() if dump.exists() else b""
    dump.unlink(missing_ok=True)
    entries = (os.fsdecode(entry).partition("=") for entry in dumped.split(b"\0") if entry)
    failed = [
        f"in `setup`, {line.subject} failed with exit code {line.code}, and the rest went on."
        + (f" The output until then:{_last_lines(before, 5)}" if before.strip() else "")
        for before, line in zip(pieces[::2], map(shell.FailedLine.parse, pieces[1::2]), strict=False)
        if line.is_worth_telling
    ]
    left = {name: value for name, _, value in entries if not _SHELL_STATE.fullmatch(name)}
    return Prepared(left, failed, problem)


def _last_lines(output: str, count: int) -> str:
    return "".join(f"\n    {line}" for line in output.splitlines()[-count:])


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
