import pytest
from network import RECIPE

from harness import Project, weights_of
from venvs import venv_with


@pytest.fixture(scope="session")
def ray_python(tmp_path_factory):
    return venv_with("ray", tmp_path_factory.mktemp("ray")) / "bin" / "python"


@pytest.fixture(scope="session")
def on_one_host(tmp_path_factory):
    """The weights that every way of running RECIPE on four ranks must end with."""
    project = Project(tmp_path_factory.mktemp("one"))
    project.launch(project.spec(ranks=4, **RECIPE))
    yield weights_of(project.status())
    project.close()
