"""A private temporary folder that goes when its process does, however that ends."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

# The second try is for files of a dying rank.
_JANITOR = 'exec 3<&0; (read line; rm -rf "$0" || { sleep 1; rm -rf "$0"; }) <&3 &'


class Scratch:
    def __init__(self, path: Path | None = None) -> None:
        self.path = path or Path(os.path.realpath(tempfile.mkdtemp(prefix="ranklaunch-")))
        read_end, write_end = os.pipe()
        self._janitor = open(write_end, "wb")  # noqa: SIM115  (open for life)
        with open(read_end, "rb") as pipe:
            quiet = subprocess.DEVNULL
            command = ["sh", "-c", _JANITOR, str(self.path)]
            if subprocess.call(command, stdin=pipe, stdout=quiet, stderr=quiet, start_new_session=True):
                self.close()
                raise OSError("cannot start the process that clears up after a job. Check `ulimit -u`.")

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._janitor.close()
