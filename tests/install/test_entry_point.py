"""What `launch` does before any command: help, version, completion, and the check of the system."""

import os
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

import ranklaunch
from harness import BIN
from ranklaunch.cli.main import launch
from ranklaunch.errors import InputError
from ranklaunch.store.writer import RunWriter


def test_version(project):
    assert project.launch("--version").stdout.split()[-1] == ranklaunch.__version__


def test_help_imports_nothing_heavy(project):
    done = project.launch("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and "completion" in done.stdout
    assert not imported & {"ray", "pydantic", "yaml", "mindspore", "numpy", "rich", "jinja2", "fsspec"}


@pytest.mark.parametrize("args", [["job.yaml"], ["resume"], ["doctor"]])
def test_ranks_are_started_only_on_linux(monkeypatch, args):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(InputError, match=r"needs Linux.*macOS"):
        CliRunner().invoke(launch, args, catch_exceptions=False)
    assert CliRunner().invoke(launch, [*args, "--help"]).exit_code == 0


@pytest.fixture
def run_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LAUNCH_RUNS_DIR", raising=False)
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    for name in ("small.yaml", "s p a c e.yaml", "script.py"):
        (tmp_path / name).touch()
    writer = RunWriter.create("trial", "run: x", [], None)
    writer.close()
    return writer.run.record()["id"]


def offered(*words):
    env = {
        "_LAUNCH_COMPLETE": "bash_complete",
        "COMP_WORDS": " ".join(words),
        "COMP_CWORD": str(len(words) - 1),
    }
    result = CliRunner().invoke(launch, env=env, prog_name="launch", catch_exceptions=False)
    return result.stdout.split()


def test_what_is_offered(run_id):
    assert offered("launch", "s")[-2:] == ["plain,schema", "plain,small.yaml"]
    assert offered("launch", "jobs/") == ["file,jobs/"]
    assert offered("launch", "submit", "sm") == ["file,sm"]
    assert offered("launch", "small.yaml", "--dr") == ["plain,--dry-run"]
    assert offered("launch", "statsu", "--dr") == ["plain,--dry-run"]  # a slip raises nothing
    assert offered("launch", "logs", "") == [f"plain,{run_id}"]
    assert offered("launch", "status", "../") == ["dir,../"]
    assert offered("launch", "init", "dig") == ["plain,digits_2p"]


ASKING = {
    "bash": 'eval "$(launch completion bash)"; COMP_WORDS=(launch stop tr); COMP_CWORD=2;'
    '_launch_completion launch; echo "${COMPREPLY[@]}"',
    "zsh": 'compdef() { : }; compadd() { echo $completions }; eval "$(launch completion zsh)";'
    "words=(launch stop tr); CURRENT=3; _launch_completion",
    "fish": "launch completion fish | source; complete --do-complete 'launch stop tr'",
}


@pytest.mark.parametrize("shell", ASKING)
def test_a_real_shell_completes_a_run_id(run_id, shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    env = os.environ | {"HOME": str(tmp_path)}
    done = subprocess.run([shell, "-c", ASKING[shell]], env=env, capture_output=True, text=True)
    assert done.stdout.split() == [run_id], done.stderr
