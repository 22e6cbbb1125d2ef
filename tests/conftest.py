import pytest

from harness import ROOT, Project

RAY_FOLDERS = {ROOT / "tests" / name for name in ("jobs", "chaos", "hosts")}
# These mostly wait, so they go first, while the other lane has work for the cores.
MOSTLY_IDLE = {"test_faults.py", "test_endings.py", "test_devices.py"}


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path / "project")
    yield made
    made.close()


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in this same hook
def pytest_collection_modifyitems(items):
    """Two lanes for scripts/test: the tests that start Ray go one at a time, and all others beside them."""
    items.sort(key=lambda item: item.path.name not in MOSTLY_IDLE)
    for item in items:
        starts_ray = item.path.parent in RAY_FOLDERS or item.get_closest_marker("starts_ray")
        item.add_marker(pytest.mark.xdist_group("ray" if starts_ray else "plain"))
