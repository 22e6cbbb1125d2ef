"""Committing checkpoints, recovering from a crash at any point, and noticing damage."""

import hashlib
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from ranklaunch.errors import LaunchError
from ranklaunch.store.checkpoints import Checkpoint, CheckpointStore, StoredFile
from ranklaunch.store.paths import inside


@pytest.fixture
def store(tmp_path):
    return CheckpointStore(tmp_path / "checkpoints")


def commit(store, step, contents=None, parts=0, set_aside=False):
    incoming, files = store.incoming(str(step)), []
    for name, data in (contents or {"model.ckpt": b"weights"}).items():
        (incoming / name).parent.mkdir(parents=True, exist_ok=True)
        (incoming / name).write_bytes(data)
        files.append(StoredFile(name, len(data), hashlib.sha256(data).hexdigest()))
    store.commit(incoming, files, {"step": step, "attempt": 1, "parts": parts}, set_aside)


def contents(store):
    found = [store.examine(step) for step in store.steps()]
    assert all(isinstance(checkpoint, Checkpoint) for checkpoint in found), found
    return {checkpoint.step: (checkpoint.path / "model.ckpt").read_bytes() for checkpoint in found}


def test_recovery_clears_only_our_own_work_folders(store):
    commit(store, 5)
    theirs = [".my-backup", ".pruned-by-hand", ".replaced-last-week"]
    for name in (*theirs, ".incoming-6-1-0", ".pruned-4"):
        (store.root / name).mkdir()
    store.recover()
    assert sorted(os.listdir(store.root)) == [*theirs, "5"]


def test_a_checkpoint_comes_into_view_only_after_its_manifest_is_on_disk(store, monkeypatch):
    synced = []

    def fsync(descriptor):
        synced.append((os.fstat(descriptor).st_ino, store.steps()))

    monkeypatch.setattr(os, "fsync", fsync)
    commit(store, 5)
    path = store.examine(5).path
    order = [(path / "manifest.json", []), (path, []), (path.parent, [5]), (path.parent.parent, [5])]
    assert synced == [(file.stat().st_ino, steps) for file, steps in order]


class Crash(BaseException):
    pass


@pytest.mark.parametrize(
    ("change", "after"),
    [
        (lambda store: commit(store, 9, {"model.ckpt": b"new"}), {5: b"weights", 9: b"new"}),
        (lambda store: commit(store, 5, {"model.ckpt": b"new"}), {5: b"new"}),
        (lambda store: store.prune(5), {}),
    ],
    ids=["commit", "replace", "prune"],
)
def test_a_crash_at_any_point_leaves_the_old_state_or_the_new(tmp_path, monkeypatch, change, after):
    def crashing(function, calls, point):
        def call(*args, **kwargs):
            if next(calls) >= point:
                raise Crash
            return function(*args, **kwargs)

        return call

    outcomes, crashed = [], True
    while crashed:
        root = tmp_path / str(len(outcomes))
        store, calls = CheckpointStore(root), itertools.count()
        commit(store, 5)
        with monkeypatch.context() as patch:
            for owner, name in [(os, "fsync"), (Path, "rename"), (Path, "replace"), (shutil, "rmtree")]:
                patch.setattr(owner, name, crashing(getattr(owner, name), calls, len(outcomes)))
            try:
                change(store)
                crashed = False
            except Crash:
                pass
        store.recover()
        outcomes.append(contents(store))
        assert sorted(os.listdir(root)) == list(map(str, outcomes[-1]))
    assert [state for state, _ in itertools.groupby(outcomes)] == [{5: b"weights"}, after]


def test_only_plain_numbers_are_steps_and_they_sort_as_numbers(store, tmp_path):
    for step in (100, 0, 20):
        commit(store, step)
    commit(store, 3, set_aside=True)
    commit(store, 4, set_aside=True)
    for name in ("020", "007", "²", "notes"):
        (tmp_path / "checkpoints" / name).mkdir()
    assert store.steps() == [checkpoint.step for checkpoint in store.whole()] == [0, 20, 100]
    assert json.loads((tmp_path / "checkpoints/set-aside/manifest.json").read_text())["step"] == 4


@pytest.mark.parametrize(
    ("data", "damage", "still_listed"),
    [
        (b"weig", "model.ckpt has 4 bytes instead of 7", False),
        (b"Weights", "model.ckpt does not match its hash", True),
        (None, "model.ckpt: No such file or directory", False),
    ],
)
def test_a_damaged_file(store, data, damage, still_listed):
    commit(store, 5)
    file = store.examine(5).path / "model.ckpt"
    file.unlink() if data is None else file.write_bytes(data)
    assert (store.examine(5), bool(store.whole())) == (damage, still_listed)
    moved = store.quarantine(5)
    store.recover()
    assert store.steps() == [] and (moved / "manifest.json").exists()


@pytest.mark.parametrize("parts", [0, 2])
def test_no_flipped_bit_in_a_manifest_changes_what_a_rank_is_handed(store, parts):
    commit(store, 5, {"rank_0/a.ckpt": b"a", "rank_1/a.ckpt": b"b"} if parts else None, parts)
    good = store.examine(5)
    manifest = good.path / "manifest.json"
    text = manifest.read_bytes()
    for position, bit in itertools.product(range(len(text)), (1, 4, 128)):
        manifest.write_bytes(text[:position] + bytes([text[position] ^ bit]) + text[position + 1 :])
        found = store.examine(5)
        assert isinstance(found, str) or found == good, manifest.read_bytes()


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"files": [], "parts": 0}', '{"files": 3, "parts": 0}'])
def test_a_bad_manifest(store, text):
    commit(store, 5)
    (store.examine(5).path / "manifest.json").write_text(text)
    assert store.examine(5).startswith("its manifest is") and store.whole() == []


@pytest.mark.parametrize("name", ["../6/model.ckpt", "{root}/6/model.ckpt", "", "a\0b"])
def test_a_manifest_cannot_name_a_file_outside_its_folder(store, tmp_path, name):
    commit(store, 5)
    commit(store, 6)
    manifest = store.examine(5).path / "manifest.json"
    quoted = json.dumps(name.format(root=tmp_path / "checkpoints"))
    manifest.write_text(manifest.read_text().replace('"model.ckpt"', quoted))
    assert store.examine(5) == "its manifest is missing or unreadable"


def test_a_rank_s_file_name_cannot_lead_outside():
    assert str(inside("./a//b..c")) == "a/b..c"
    with pytest.raises(LaunchError, match="leads outside"):
        inside("a/../../b")


def test_ranks_get_their_files_under_their_own_names(store):
    own = {"manifest.json": b"the script's own", "small.ckpt": b"1", "large.ckpt": b"22"}
    commit(store, 1, {store.stored_name(name, None): data for name, data in own.items()})
    commit(store, 2, {store.stored_name(f"{rank}.bin", rank): b"x" for rank in range(11)}, parts=11)
    first, second = store.whole()
    assert {name: (first.path / file.name).read_bytes() for name, file in first.files_of(0).items()} == own
    assert (first.weights_files_of(3)[0], list(second.files_of(1))) == ("large.ckpt", ["1.bin"])
