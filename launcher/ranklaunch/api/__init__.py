"""Start, follow and read runs from Python. docs/reference/api.md shows these docstrings.

Only the names in `__all__` are public. The submodules also serve the commands, and may change.
"""

from ranklaunch.api.runs import Run, list_runs, open_run, run, start, write_report
from ranklaunch.api.specs import Spec
from ranklaunch.errors import InputError, LaunchError

__all__ = [
    "InputError",
    "LaunchError",
    "Run",
    "Spec",
    "list_runs",
    "open_run",
    "run",
    "start",
    "write_report",
]
