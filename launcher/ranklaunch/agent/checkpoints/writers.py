"""Which files are being written on this node."""

import contextlib
import os
import stat


def open_for_writing() -> set[str]:
    """Of any process that we may look at, since ranks often share a folder."""
    paths = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    if descriptor.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        paths.add(os.readlink(descriptor))
    return paths
