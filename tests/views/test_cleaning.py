"""`launch clean`, and the commands of other tools."""

import time

import pytest
from written_run import WrittenRun, launch

from pseudo_terminal import Terminal


@pytest.fixture
def runs(project, monkeypatch):
    for name, folder in (("LAUNCH_RUNS_DIR", "runs"), ("LAUNCH_CACHE_DIR", "cache")):
        monkeypatch.setenv(name, str(project.folder / folder))
        project.env[name] = str(project.folder / folder)
    made = {name: WrittenRun(project.folder / "runs" / name) for name in ("old", "new", "live")}
    for name, days in (("old", 40), ("new", 1)):
        made[name].checkpoint(1, {"model.ckpt": bytes(2_000_000)})
        made[name].end(ended=time.time() - days * 86400)
    project.write(f"cache/inputs/{'a' * 24}/rows", "cached")
    project.write("cache/inputs/theirs/rows", "not ours")
    return made


def left(project, folder="runs"):
    return sorted(path.name for path in (project.folder / folder).iterdir())


def test_it_shows_what_it_would_free_and_deletes_nothing_unasked(project, runs):
    shown = launch("clean", "--dry-run")
    assert [line.split()[0] for line in shown.out.splitlines()] == ["2.3", "2.3", "0.0"]
    assert "is live" in shown.err
    assert "add --yes" in project.launch("clean", code=2).stderr
    assert "has no unit" in launch("clean", "--older-than", "30", "--yes").err
    assert launch("clean", "live", "--yes").code == 2
    assert left(project) == ["live", "new", "old"]


def test_on_a_terminal_it_asks(project, runs):
    for answer, staying in (("n", ["live", "new", "old"]), ("y", ["live", "new"])):
        with Terminal() as terminal:
            cleaning = terminal.start(project, "clean", "--older-than", "30d")
            terminal.showing("Delete these 2.3 MB")
            terminal.type(f"{answer}\n")
            project.finish(cleaning)
        assert left(project) == staying


def test_it_deletes_only_what_runs_wrote(project, runs):
    project.write("runs/old/notes.txt", "mine")
    elsewhere = project.write("disk/rank-0/result", "behind a link")
    (runs["new"].path / "outputs").symlink_to(project.folder / "disk")
    kept = WrittenRun(project.folder / "kept")
    kept.end()
    (project.folder / "runs/best").symlink_to(kept.path)
    assert launch("clean", "--yes").code == 0 and kept.run.is_run()
    assert (left(project), left(project, "runs/old")) == (["best", "live", "old"], ["notes.txt"])
    assert left(project, "cache/inputs") == ["theirs"] and elsewhere.exists()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("help", "--help"), ("kill", "stop"), ("cancel", "stop"), ("ps", "ls"), ("rm", "clean")],
)
def test_another_tools_command_names_ours(typed, meant):
    refused = launch(typed)
    assert refused.code == 2 and f"Did you mean {meant}?" in refused.err
