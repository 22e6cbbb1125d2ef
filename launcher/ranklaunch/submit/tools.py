"""Running a cluster's own command-line tools."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping, Sequence

from ranklaunch.errors import LaunchError

_SECONDS = 120


class ToolFailed(LaunchError):
    pass


def run_tool(argv: Sequence[str], text: str = "", env: Mapping[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            argv, input=text, env=env, capture_output=True, text=True, errors="replace", timeout=_SECONDS
        )
    except OSError as error:
        raise LaunchError(
            f"cannot run {argv[0]}: {error.strerror}. Use a machine that has it on PATH."
        ) from None
    except subprocess.TimeoutExpired:
        raise ToolFailed(f"{argv[0]} gave no answer in {_SECONDS} s") from None
    if done.returncode:
        raise ToolFailed(
            "; ".join(done.stderr.strip().splitlines()[-5:]) or f"{argv[0]} exited with {done.returncode}"
        )
    return done.stdout
