"""A private temporary folder that goes when its process does, however that ends."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ranklaunch.agent.host import rescue

# The temporary folder from before a private Ray put its own in its place. Ranks do not inherit RAY_*.
LASTING_VARIABLE = "RAY_LAUNCH_LASTING_TMPDIR"
GROUP_FILE = "process-group"  # names one that is to end with the folder

_RESCUE = (
    "import pathlib, sys; scratch = pathlib.Path(sys.argv[1]); sys.path.insert(0, str(scratch / 'code'));"
    "from ranklaunch.agent.host import rescue; rescue.after_its_owner(scratch)"
)
# A folder whose outputs could not be rescued stays. The second `rm` is for files of a dying rank.
_CLEAR = f"""
[ -s "$0/{GROUP_FILE}" ] && kill -9 "-$(cat "$0/{GROUP_FILE}")"
for scratch in "$0" "$0"/ranklaunch-*; do
  [ -e "$scratch/{rescue.PLAN}" ] && "$1" -I -S -c "$2" "$scratch"
  [ -e "$scratch/{rescue.PLAN}" ] && exit
done
rm -rf "$0" || {{ sleep 1; rm -rf "$0"; }}
"""
_JANITOR = f"exec 3<&0; (read line; {_CLEAR}) <&3 &"


class Scratch:
    def __init__(self, path: Path | None = None) -> None:
        self.path = path or Path(os.path.realpath(tempfile.mkdtemp(prefix="ranklaunch-")))
        self._held = [os.open(self.path, os.O_RDONLY)]
        rescue.lock(self._held[0])
        read_end, write_end = os.pipe()
        self._held.append(write_end)
        with open(read_end, "rb") as pipe:
            if self._run(_JANITOR, pipe.fileno()):
                self.close()
                raise OSError("cannot start the process that clears up after a job. Check `ulimit -u`.")

    def close(self) -> None:
        if self._held:
            lock, janitor = self._held
            self._held = []
            os.close(lock)
            self._run(_CLEAR, subprocess.DEVNULL)
            os.close(janitor)

    def _run(self, script: str, stdin: int) -> int:
        command, quiet = ["sh", "-c", script, str(self.path), sys.executable, _RESCUE], subprocess.DEVNULL
        return subprocess.call(command, stdin=stdin, stdout=quiet, stderr=quiet, start_new_session=True)


def lasting_folder() -> str:
    """A temporary folder that outlives the job."""
    return os.environ.get(LASTING_VARIABLE) or tempfile.gettempdir()
