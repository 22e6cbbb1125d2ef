"""One code on all nodes, with the node's real calls and no Ray."""

import asyncio

import pytest

from ranklaunch.agent.host.host import serve_files
from ranklaunch.driver.code import Code
from ranklaunch.spec.model import JobSpec
from ranklaunch.store import workdir
from ranklaunch.wire.orders import WatchOrder


class Node:
    host = "node-a"

    async def ask(self, request):
        return serve_files(request)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def other_node(tmp_path):
    """What it holds after `setup` has written files here and there, and then the user or the job."""
    here, there = tmp_path / "here", tmp_path / "there"
    write(here, {"src/train.py": "old", "unused.py": "", "node.yaml": "blank"})

    async def run(later, removed=()):
        code = Code(JobSpec(run="x", workdir=str(here)))
        await code.ship({(node := Node()): str(there)}, print)
        for folder in (here, there):
            write(folder, {"node.yaml": folder.name})
        await code.accept_setup()
        write(here, later)
        for name in removed:
            (here / name).unlink()
        await code.level([node])
        return {str(path.relative_to(there)): path.read_text() for path in there.rglob("*.*")}

    return lambda *args: asyncio.run(run(*args))


def test_an_edit_reaches_it_and_what_its_setup_wrote_stays(other_node):
    edits = {"src/train.py": "new", "src/added.py": "added"}
    assert other_node(edits, ["unused.py"]) == edits | {"node.yaml": "there"}


def test_what_the_job_writes_is_not_shipped_and_crowds_no_code_out(other_node, monkeypatch):
    monkeypatch.setattr(workdir, "_FILES_SEARCHED_FOR_CODE", 5)
    written = {f"data/{number}.yaml": "" for number in range(9)}
    assert other_node(written) == {"src/train.py": "old", "unused.py": "", "node.yaml": "there"}


def test_the_runs_own_saves_are_not_shipped(tmp_path):
    write(
        tmp_path / "here",
        dict.fromkeys(
            ["train.py", "out/iter_5/shard", "out/latest_checkpointed_iteration.txt", "out.torn/a"], ""
        ),
    )
    code = Code(JobSpec(run="x", workdir=str(tmp_path / "here")))
    code.saves = WatchOrder(str(tmp_path / "here"), "out/iter_*")
    asyncio.run(code.ship({Node(): str(tmp_path / "there")}, print))
    assert [path.name for path in (tmp_path / "there").rglob("*")] == ["train.py"]
