"""Outputs outlive the scratch folder that they were written in."""

import math
import subprocess
import sys

import pytest

from harness import wait_until
from ranklaunch import files
from ranklaunch.agent.host import rescue
from ranklaunch.agent.host.private_folder import PrivateFolder
from ranklaunch.agent.host.scratch import Scratch
from ranklaunch.cluster.bundle import unpack_code
from ranklaunch.errors import LaunchError
from ranklaunch.wire.orders import ProcessOrder

OWNER = "import pathlib, sys; from ranklaunch.agent.host.scratch import Scratch\n"
OWNER += "kept = Scratch(pathlib.Path(sys.argv[1])); print(flush=True); input()"


class Node:
    def __init__(self, folder):
        self.scratch, self.target = folder / "ranklaunch-scratch", folder / f"{rescue.FOLDER_PREFIX}1"
        self.project = folder / "project"
        unpack_code(self.scratch)
        for path in ("ranklaunch-scratch/out/deep/a.txt", "ranklaunch-scratch/work/b.png", "project/c.png"):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(path[-5:])
        order = {"patterns": ["*.png"], "skipped": [], "since": 0}
        orders = {
            0: order | {"folder": str(self.scratch / "out"), "cwd": str(self.scratch / "work")},
            1: order | {"folder": str(self.scratch / "absent"), "cwd": str(self.project)},
        }
        rescue.write_plan(self.scratch, str(self.target), orders)

    def owner(self):
        pipe = subprocess.PIPE
        process = subprocess.Popen([sys.executable, "-c", OWNER, self.scratch], stdin=pipe, stdout=pipe)
        process.stdout.readline()
        return process

    def rescued(self):
        listing = rescue.rescued(str(self.scratch), str(self.target), math.inf)
        return {rank: [entry["name"] for entry in entries] for rank, (entries, *_) in listing.items()}


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


ALL = {0: ["b.png", "deep/a.txt"], 1: ["c.png"]}


def test_a_killed_agents_janitor_rescues_them_and_leaves_the_users_own_folder_alone(node):
    with node.owner() as owner:
        owner.kill()
    wait_until(lambda: not node.scratch.exists(), "the janitor has cleared up")
    assert node.rescued() == ALL
    rescue.remove(str(node.target))
    assert not node.target.exists() and (node.project / "c.png").read_text() == "c.png"


def test_a_later_driver_does_it_where_the_janitor_died_too(node):
    assert node.rescued() == ALL and not node.scratch.exists()


def test_a_copy_of_a_live_run_takes_nothing_from_it(node, monkeypatch):
    monkeypatch.setattr(rescue, "_OWNER_SECONDS", 0.1)
    with node.owner() as owner:
        with pytest.raises(LaunchError, match="a live job holds"):
            node.rescued()
        assert (node.scratch / "out/deep/a.txt").exists()
        owner.kill()


def test_a_scratch_folder_stays_until_its_outputs_could_be_rescued(node):
    node.target.touch()  # in the way, as a full disk would be
    Scratch(node.scratch).close()
    node.target.unlink()
    assert node.rescued() == ALL


def test_only_what_the_driver_lacks_is_rescued(node):
    rescue.carry_out(node.scratch, {0: {"b.png"}, 1: None})
    assert node.rescued() == {0: ["deep/a.txt"]}


def test_a_run_folder_cannot_name_just_any_folder(node):
    (node.project / "rank-0").mkdir()
    (node.project / "rank-0/private").touch()
    assert rescue.rescued(str(node.project), str(node.project), math.inf) == {}
    rescue.remove(str(node.project))
    assert (node.project / "rank-0/private").exists()


def test_a_file_that_cannot_fit_is_not_read(node):
    [entry], _ = files.describe_all([(node.project / "c.png", "c.png")], room=4)
    assert (entry["size"], entry["sha256"]) == (5, "")


@pytest.mark.parametrize("agent_lives", [True, False])
def test_a_private_folder_gets_the_code_of_each_attempt(tmp_path, agent_lives):
    source, own, folder = tmp_path / "source", tmp_path / "own", PrivateFolder()
    order = ProcessOrder(1, 0, [], {}, "", {})
    source.mkdir()
    for name in ("net.py", "notes.txt"):
        (source / name).write_text("old")
    folder.fill(source, own, order)
    (own / "notes.txt").write_text("the rank's")
    wait_until(
        lambda: (
            (source / "net.py").write_text("new")
            and (source / "net.py").stat().st_mtime > (own / "notes.txt").stat().st_mtime
        ),
        "the clock has moved",
    )
    (folder if agent_lives else PrivateFolder()).fill(source, own, order)
    assert [(own / name).read_text() for name in ("net.py", "notes.txt")] == ["new", "the rank's"]
