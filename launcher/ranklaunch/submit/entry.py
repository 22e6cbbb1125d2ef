"""The `__main__` of the archive that goes to a Ray head. It may start in any Python 3."""

import atexit
import importlib
import os
import shlex
import shutil
import sys
import tempfile
import zipfile


def _python_of_ray() -> str:
    """A job's PATH need not lead to it, but the raylet above us names it."""
    pid = os.getppid()
    try:
        while pid > 1:
            with open(f"/proc/{pid}/cmdline") as file:
                for word in file.read().split("\0"):
                    if word.startswith("--python_worker_command="):
                        return shlex.split(word.partition("=")[2])[0]
            with open(f"/proc/{pid}/stat") as file:
                pid = int(file.read().rpartition(")")[2].split()[1])
    except OSError:
        pass
    return sys.executable


def main() -> None:
    python = _python_of_ray()
    if python != sys.executable and not os.environ.pop("LAUNCH_IN_RAYS_PYTHON", None):
        os.execve(python, [python, *sys.argv], dict(os.environ, LAUNCH_IN_RAYS_PYTHON="1"))
    os.environ.pop("LAUNCH_IN_RAYS_PYTHON", None)
    folder = os.path.abspath(sys.path[0])
    if zipfile.is_zipfile(folder):
        archive, folder = folder, tempfile.mkdtemp(prefix="ranklaunch-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        zipfile.ZipFile(archive).extractall(folder)
    sys.path[0] = folder
    importlib.import_module("ranklaunch.cli.on_head").main(folder)


if __name__ == "__main__":
    main()
