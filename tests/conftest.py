import contextlib
import functools
import os
import signal
import subprocess
import zlib
from pathlib import Path

import psutil
import pytest

from harness import ROOT, Project

RAY_FOLDERS = {ROOT / "tests" / name for name in ("jobs", "chaos", "hosts")}
COMPUTING_FOLDERS = {ROOT / "tests" / name for name in ("recipes", "trainer")}
LOWEST_PRIORITY = 19


@pytest.fixture(scope="session", autouse=True)
def interruptible_children():
    """A shell's background job ignores SIGINT, and would pass that on to the commands under test."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_state_folder(tmp_path_factory, request, monkeypatch):
    """Runs that a test makes are known by their ids only to that test."""
    own = f"state/{zlib.crc32(request.node.nodeid.encode())}"
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / own))


@pytest.fixture
def project(tmp_path, request):
    made = Project(tmp_path / "project", in_process=bool(request.node.get_closest_marker("in_process")))
    yield made
    made.close()


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def starts_ray(item):
    is_in_their_folders = item.path.parent in RAY_FOLDERS and not item.get_closest_marker("in_process")
    return is_in_their_folders or item.get_closest_marker("starts_ray") is not None


def only_computes(item):
    return item.path.parent in COMPUTING_FOLDERS and not starts_ray(item)


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in this same hook
def pytest_collection_modifyitems(items):
    """Three lanes for scripts/test. The tests that start Ray go one at a time, and the others beside them."""
    items.sort(key=only_computes)  # last, if they share a process, since that gives up its priority for good
    for item in items:
        lane = "ray" if starts_ray(item) else "computing" if only_computes(item) else "plain"
        item.add_marker(pytest.mark.xdist_group(lane))


@pytest.hookimpl(tryfirst=True)  # before the fixtures, which train too
def pytest_runtest_setup(item):
    """The other lanes are longer and often wait, so tests that only compute take the cycles left over."""
    if only_computes(item) and int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)) > 1:
        yield_the_cores()


@functools.cache
def yield_the_cores():
    for thread in psutil.Process().threads():  # each has its own priority, and MindSpore may have made some
        with contextlib.suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, thread.id, LOWEST_PRIORITY)
    with contextlib.suppress(OSError):  # many kernels share the cores among sessions first
        os.setsid()
        Path("/proc/self/autogroup").write_text(str(LOWEST_PRIORITY))
