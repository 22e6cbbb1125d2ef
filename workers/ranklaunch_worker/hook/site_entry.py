"""Put on the ranks' path as `sitecustomize.py`: installs the hook, then runs the user's own file."""

import importlib
import os
import sys


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    path, ours = sys.path[:], sys.modules.pop("sitecustomize")
    hidden = [entry for entry in path if entry == here]
    sys.path[:] = [entry for entry in path if entry != here]
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
        sys.path[:0] = hidden


if __name__ == "sitecustomize":
    # A rank's command may call any old Python along the way; that one runs without the hook.
    if sys.hexversion >= 0x03090000:
        importlib.import_module("ranklaunch_worker.hook").install()
    _run_the_hidden_sitecustomize()
