import pytest

from harness import ROOT, Project

RAY_FOLDERS = {ROOT / "tests" / name for name in ("jobs", "chaos", "hosts")}


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path / "project")
    yield made
    made.close()


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in this same hook
def pytest_collection_modifyitems(items):
    """Two lanes for scripts/test: the tests that start Ray go one at a time, and all others beside them."""
    for item in items:
        starts_ray = item.path.parent in RAY_FOLDERS or item.get_closest_marker("starts_ray")
        item.add_marker(pytest.mark.xdist_group("ray" if starts_ray else "plain"))
