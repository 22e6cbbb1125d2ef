"""Seeded fuzzing of the parsers for command lines, host lists and users' scripts."""

import contextlib
import glob
import os
import shlex
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fuzzing import SEEDED, damaged, soup
from ranklaunch import files
from ranklaunch.agent.warm_start import programs
from ranklaunch.api.scripts import spec_of_script
from ranklaunch.cli import other_launchers
from ranklaunch.errors import InputError
from ranklaunch.plan import hosts, platform
from ranklaunch.spec import imports, secret_names
from ranklaunch.text import numbers_in, rank_ranges


@SEEDED
@given(st.sets(st.integers(0, 40), min_size=1))
def test_ranges_read_back(numbers):
    assert numbers_in(rank_ranges(numbers), below=41) == sorted(numbers)


@SEEDED
@given(soup([*"0123,-"]) | damaged("0-3,6", [*"9,-"]))
def test_any_ranges(text):
    assert all(0 <= number < 100 for number in numbers_in(text, below=100) or ())


@SEEDED
@given(damaged("a slots=8  # first\nuser@b:8\nnode[01-03]\n", [*"[],:#-@", " slots=", "max_slots=2"]))
def test_any_hostfile(text):
    try:
        names, slots = hosts.of_file(text, "hosts")
    except InputError as error:
        assert str(error).startswith("hosts")
        return
    assert len(set(names)) == len(names) >= len(slots) and 0 not in slots
    assert not any(name.startswith("-") or len(name.split()) != 1 for name in names)


@SEEDED
@given(damaged("a,b", [*",[]"]), soup([*"012"]), soup([*"0169"]))
def test_any_variables_of_a_platform(nodes, own, port):
    env = {"LAUNCH_NODES": nodes, "LAUNCH_NODE_RANK": own, "LAUNCH_JOIN_PORT": port, "LAUNCH_JOIN_TOKEN": "t"}
    with contextlib.suppress(InputError):
        peers = platform.peers(env)
        assert peers is None or (0 <= peers.own < len(peers.names) and 0 < peers.port < 1 << 16)


OPTIONS = ["msrun", "torchrun", "python", "-m", "-u", "--", "train.py", "--set", "--join=False", "2:4", "8"]
OPTIONS += ["--worker_num", "--local_worker_num=", "--nnodes", "--nproc-per-node=", "--max_restarts"]


@SEEDED
@given(st.lists(st.sampled_from(OPTIONS) | soup(OPTIONS), max_size=8))
def test_any_line_for_another_launcher_gets_a_command(words):
    ours, theirs, job = other_launchers.split(words, {"--set": True})
    assert job == words[len(words) - len(job) :]
    message = str(other_launchers.refusal("run", ours, theirs, job))
    assert message.splitlines()[1].startswith("  launch ") and shlex.join(job) in message


@SEEDED
@given(st.text("abcXYZ019", min_size=8), st.sampled_from(["export HF_TOKEN={}", "x --password '{}' y"]))
def test_a_secret_in_a_script_is_found(value, form):
    assert value in dict(secret_names.in_script(form.format(value))).values()


@SEEDED
@given(soup([*"'\"$=:;{}", "TOKEN", "--api_key", "Bearer ", "://", "@", "a1" * 12]), st.booleans())
def test_what_is_taken_for_a_secret_stands_in_the_text(text, is_python):
    assert all(value and value in text for _, value in secret_names.in_file(text, is_python))


PYTHON = "import os\nfrom . import net\nfrom net import a\nimport mindspore as ms\n"
SHELL = 'cd "$HERE"\npython -m net # torch\nbash $HERE/net.py\n'
CODE = [*".()'\"#:$\\", "import ", "from ", " -m ", ".py", ".sh", "/", "torchrun "]


@SEEDED
@given(damaged(PYTHON, CODE), damaged(SHELL, CODE))
def test_any_script_is_given_a_framework_or_refused(python, shell):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := Path(name))
        for file, text in {"train.py": python, "net.py": python, "train.sh": shell}.items():
            (folder / file).write_text(text)
        for script in ("train.py", "train.sh"):
            found = imports.frameworks_of(folder / script, [folder])
            with contextlib.suppress(InputError):
                assert spec_of_script(script, [], False, [], print).framework in (found or ["none"])
        order = {"arguments": ["train.py"], "cwd": name, "env": {}, "modules": ["mindspore"], "importers": []}
        with contextlib.suppress(programs.Unfit):
            assert programs.examine(order, folder).entry == "train.py" and "mindspore" in python


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree")
    for name in ("x.ckpt", "a/x.ckpt", "a/b/y.txt", "a/b/a/x.ckpt", "a/.hidden/x.ckpt", "b/.x.ckpt"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


@SEEDED
@given(st.lists(st.sampled_from(["**", "*", "a", "b", "*.ckpt", "?", "[ab]"]), min_size=1, max_size=4))
def test_without_links_a_pattern_finds_the_files_that_glob_finds(tree, parts):
    def only_files(names):
        return {os.path.normpath(name) for name in names if (tree / name).is_file() and name[-1] != "/"}

    pattern = "/".join(parts)
    assert only_files(files.found_by(pattern, tree)) == only_files(
        glob.glob(pattern, root_dir=tree, recursive=True)
    )
