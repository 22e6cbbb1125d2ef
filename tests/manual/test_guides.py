"""The guides that need one machine. Those for several are followed in tests/hosts."""

import pytest

from guides import follow
from harness import ROOT


@pytest.mark.starts_ray
def test_your_own_script(project):
    follow("script", project)
    assert (project.folder / "report.html").is_file()
    assert list(project.folder.glob("runs/*/checkpoints/500/rank_0/model.ckpt"))


@pytest.mark.cluster
@pytest.mark.starts_ray
def test_hugging_face(project):
    (home := project.folder.parent / "home").mkdir()
    (home / "hf").symlink_to(ROOT / ".venv" / "torch")
    follow("trainers", project)
    assert project.metrics("loss")[-1]["step"] == 500


@pytest.mark.starts_ray
@pytest.mark.slow
def test_a_job_that_lasts_weeks(project):
    follow("weeks", project)
    assert list(project.folder.parent.glob("home/mirror/*/checkpoints/600/manifest.json"))


@pytest.mark.parametrize("name", ["ascend", "moving"])
def test_a_guide_that_trains_nothing(project, name):
    follow(name, project)
