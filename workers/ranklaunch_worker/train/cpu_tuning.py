"""What makes a step cheaper when the CPU does the computing. None of it changes a result."""

from __future__ import annotations

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def apply() -> None:
    """Before the first kernel runs."""
    # Else kernels are queued for other threads, and this one spins until they are done. With no card to
    # keep busy, that only takes a core from the kernels and from the peers.
    os.environ.setdefault("MS_DEV_HOST_BLOCKING_RUN", "1")
    if platform.libc_ver()[0] == "glibc":
        # Each message of gradients frees megabytes that the next needs again. Given back to the system,
        # they would be faulted in and zeroed every time.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
