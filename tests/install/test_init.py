"""`launch init`."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from harness import ROOT
from ranklaunch.cli.main import launch
from ranklaunch.errors import InputError
from ranklaunch.spec.document import Document
from ranklaunch.spec.loading import load_spec

BUNDLED = sorted(file.stem for file in (ROOT / "jobs").glob("*.yaml"))


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(*args):
    result = CliRunner().invoke(launch, ["init", *args], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_the_starter_names_a_schema_that_lies_beside_it():
    result = init("--dir", "我的 job")
    assert sorted(result.stdout.splitlines()) == sorted(contents())
    assert "launch '我的 job/job.yaml'" in result.stderr
    spec = Path("我的 job/job.yaml")
    schema = re.match(r"# yaml-language-server: \$schema=(.*)", spec.read_text())[1]
    assert "resources" in json.loads((spec.parent / schema).read_text())["properties"]
    assert Path(load_spec(spec).workdir, "train.py").is_file()


def test_the_list_describes_every_job():
    rows = [line.split(maxsplit=1) for line in init("--list").stdout.splitlines()]
    assert [name for name, _ in rows] == ["starter", *BUNDLED]
    assert not contents()


@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_job_comes_with_all_that_it_needs(name):
    init(name)
    fields = Document(Path(f"{name}.yaml").read_text(), name).data
    assert fields == Document((ROOT / "jobs" / f"{name}.yaml").read_text(), name).data
    code = (ROOT / "jobs" / fields["workdir"]).rglob("*") if "workdir" in fields else ()
    needed = [
        str(file.relative_to(ROOT / "jobs")) for file in code if file.is_file() and file.suffix != ".pyc"
    ]
    assert sorted(contents()) == sorted([f"{name}.yaml", "ranklaunch.schema.json", *needed])
    assert needed or ("run" not in fields and ":" not in fields["recipe"])


@pytest.mark.parametrize("name", ["job.yaml", "train.py"])
def test_a_users_file_is_never_overwritten(name):
    Path(name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} would be overwritten.*--dir"):
        init()
    assert contents() == {name: b"mine"}


def test_a_dangling_link_is_not_written_through():
    Path("train.py").symlink_to("elsewhere.py")
    with pytest.raises(InputError, match="would be overwritten"):
        init()
    assert not contents()


def test_a_second_job_joins_the_first_and_keeps_another_schema():
    init()
    assert init().stdout == ""
    Path("ranklaunch.schema.json").write_text("{}")
    result = init("jobs/Digits_2p.yaml")
    assert result.stdout == "digits_2p.yaml\n" and "launch schema >" in result.stderr
    assert contents()["ranklaunch.schema.json"] == b"{}"


def test_a_failure_half_way_leaves_nothing():
    Path("own_recipe").write_text("a file in the folder's place")
    with pytest.raises(InputError, match="cannot write own_recipe/"):
        init("own_recipe_2p")
    assert list(contents()) == ["own_recipe"]


@pytest.mark.parametrize(("name", "hint"), [("resnet50", "mean resnet50_8p"), ("new/folder", "--dir")])
def test_an_unknown_job(name, hint):
    with pytest.raises(InputError, match=hint):
        init(name)


@pytest.mark.in_process
@pytest.mark.slow
def test_the_starter_learns_on_two_ranks(project):
    project.launch("init")
    project.launch("job.yaml")
    status = project.status()
    assert (status["replicas"], len(status["ranks"])) == ("identical", 2)
    assert status["checkpoints"][-1]["step"] == 200
    assert len({point["value"] for point in project.metrics("loss") if point["step"] == 1}) == 2
    assert project.metrics("val/accuracy")[0]["value"] > 0.9
