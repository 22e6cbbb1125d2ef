"""Copies of a run folder and of a workdir: excerpts, the mirror, and the shipped archive."""

import hashlib
import os
import shutil
import tarfile

import pytest

from ranklaunch.errors import InputError, LaunchError
from ranklaunch.files import unpack
from ranklaunch.spec.secrets import Secrets
from ranklaunch.store import copies, parts, workdir
from ranklaunch.store.checkpoints import StoredFile
from ranklaunch.store.logs import Source
from ranklaunch.store.mirror import Mirror, download
from ranklaunch.store.objects import Location, s3_options
from ranklaunch.store.run import RunFolder
from ranklaunch.store.writer import RunWriter
from ranklaunch.submit import excerpts, frames, slurm


@pytest.fixture
def writer(tmp_path):
    made = RunWriter.create("job", "run: 'true'", [], tmp_path / "run")
    made.record_start({}, {})
    made.add_log(Source(1, 0, "stdout"), 1.0, b"first\xff\n" * 40)
    yield made
    made.close()


def save(writer, step, data=b"weights" * 30, name="zz.ckpt", set_aside=False):
    store = writer.run.checkpoints
    (store.incoming("x") / name).parent.mkdir(parents=True)
    (store.incoming("x") / name).write_bytes(data)
    file = StoredFile(name, len(data), hashlib.sha256(data).hexdigest())
    store.commit(store.incoming("x"), [file], {"step": step, "attempt": 1, "parts": 0}, set_aside)


def contents(folder):
    names = (*parts.sizes(folder, parts.EVERYTHING), "spec.yaml", "start.json", "run.json")
    return {name: (folder / name).read_bytes() for name in names}


def fetch_excerpts(run, copy, wanted=parts.EVERYTHING):
    """Returns how many bytes that took."""
    excerpt, sent = {"left": 1}, 0
    while excerpt["left"]:
        have, _ = frames.decode(frames.encode(copies.held(copy, wanted)))
        excerpt, payload = frames.answer_in("noise" + frames.framed(*excerpts.cut(run, wanted, have)))
        excerpts.apply(copy, excerpt, payload)
        sent += len(payload)
    return sent


@pytest.fixture(params=["head", "mirror"])
def refresh(request, writer, tmp_path, monkeypatch):
    """Brings `tmp_path / "copy"` up to date with the run, and returns how many bytes came."""
    monkeypatch.setattr(excerpts, "EXCERPT_BYTES", 100)
    copy, location = tmp_path / "copy", Location(str(tmp_path / "mirror"), {})
    copy.mkdir()
    mirror, sizes = Mirror(writer.run, location), []
    monkeypatch.setattr(
        location.fs, "get_file", lambda *paths: sizes.append(os.path.getsize(shutil.copyfile(*paths)))
    )

    def through_the_mirror():
        sizes.clear()
        mirror.push(everything=True)
        download(location, copy, parts.EVERYTHING)
        return sum(sizes)

    return through_the_mirror if request.param == "mirror" else lambda: fetch_excerpts(writer.run, copy)


def test_a_copy_follows_the_folder_as_it_grows_and_is_pruned(writer, refresh, tmp_path):
    for step in (1, 2):
        save(writer, step, name="rank_0/deep/zz.ckpt")
        (writer.run.path / f"checkpoints/{step}/rank_0/empty").touch()
        if step == 2:
            writer.run.checkpoints.prune(1)
            writer.add_log(Source(1, 0, "stdout"), 2.0, b"more")
        refresh()
        assert contents(tmp_path / "copy") == contents(writer.run.path)
        assert RunFolder(tmp_path / "copy").checkpoints.steps() == [step]
        assert refresh() == 0


@pytest.mark.parametrize("new", [b"b" * 210, b"b" * 300, b"b" * 5], ids=["same size", "longer", "shorter"])
def test_a_copy_gets_whatever_was_replaced(writer, refresh, tmp_path, new):
    run = writer.run
    for data, name in ((b"a" * 210, "first.ckpt"), (new, "second.ckpt")):
        save(writer, 3, data)
        save(writer, 2, data, name, set_aside=True)
        for path in (run.outputs(0) / "scores.txt", run.table_file, run.packed_workdir, run.stacks_file("a")):
            with copies.drafted(path, "test") as draft:
                draft.write_bytes(data)
        refresh()
        assert contents(tmp_path / "copy") == contents(run.path)


def test_events_that_a_power_cut_took_leave_the_copy_too(writer, refresh, tmp_path):
    writer.add_event("note", text="never reached the disk")
    refresh()
    writer.run.events_file.write_bytes(b"")
    writer.record_start({}, {})
    writer.add_event("note", text="the next driver has more to say than the first")
    refresh()
    assert contents(tmp_path / "copy") == contents(writer.run.path)


def test_a_copy_without_noted_versions_is_not_trusted(writer, refresh, tmp_path):
    save(writer, 3, b"old")
    shutil.copytree(writer.run.path, tmp_path / "copy", dirs_exist_ok=True)
    save(writer, 3, b"new")
    refresh()
    assert (tmp_path / "copy/checkpoints/3/zz.ckpt").read_bytes() == b"new"


def test_a_log_comes_from_the_head_only_once(writer, tmp_path):
    fetch_excerpts(writer.run, tmp_path / "copy")
    writer.add_log(Source(1, 0, "stdout"), 2.0, b"more")
    assert fetch_excerpts(writer.run, tmp_path / "copy") == len(b"more") + 16


def test_a_checkpoint_from_the_head_outlasts_a_mirror_that_lags(writer, tmp_path):
    location = Location(str(tmp_path / "mirror"), {})
    save(writer, 1)
    Mirror(writer.run, location).push(everything=True)
    save(writer, 2)
    fetch_excerpts(writer.run, tmp_path / "copy")
    download(location, tmp_path / "copy", ["checkpoints"])
    assert RunFolder(tmp_path / "copy").checkpoints.steps() == [1, 2]


@pytest.mark.parametrize("step", [3, 4], ids=["replaced", "pruned"])
def test_a_checkpoint_that_changes_during_a_pull_is_fetched_again(writer, tmp_path, monkeypatch, step):
    save(writer, 3, b"old")
    copyfile = shutil.copyfile

    def save_after_the_old_weights(source, target):
        if copyfile(source, target).read_bytes() == b"old":
            writer.run.checkpoints.prune(3)
            save(writer, step, b"new")

    monkeypatch.setattr(shutil, "copyfile", save_after_the_old_weights)
    (tmp_path / "copy").mkdir()
    slurm.open_handle(f"slurm://{writer.run.path}", None).pull(tmp_path / "copy")
    assert os.listdir(tmp_path / "copy/checkpoints") == [str(step)]
    assert (tmp_path / f"copy/checkpoints/{step}/zz.ckpt").read_bytes() == b"new"


def test_a_run_that_ends_during_a_pull_does_not_show_as_ended(writer, tmp_path, monkeypatch):
    copyfile = shutil.copyfile

    def end_the_run(source, target):
        copyfile(source, target)
        writer.write_status(writer.run.stored_status() | {"state": "succeeded"})

    monkeypatch.setattr(shutil, "copyfile", end_the_run)
    (tmp_path / "copy").mkdir()
    slurm.open_handle(f"slurm://{writer.run.path}", None).pull(tmp_path / "copy")
    assert RunFolder(tmp_path / "copy").stored_status()["state"] == "pending"


def test_an_answer_that_was_cut_short_is_no_answer():
    assert frames.answer_in(frames.framed({"a": 1}, os.urandom(100))[:-9]) is None


@pytest.mark.parametrize(
    ("endpoint", "style"), [("obs.cn-north-4.myhuaweicloud.com", "virtual"), ("http://192.0.2.1:9000", None)]
)
def test_obs_is_addressed_by_host_name_unless_the_endpoint_is_an_address(endpoint, style):
    config = s3_options("obs", {"OBS_ENDPOINT": endpoint})["config_kwargs"]
    assert config.get("s3", {}).get("addressing_style") == style
    assert config["request_checksum_calculation"] == "when_required"


def test_slurm_requeues_only_while_checkpoints_advance(writer):
    run = slurm.open_handle(f"slurm://{writer.run.path}", None)
    verdicts = [run.is_worth_requeueing(2)]
    save(writer, 1)
    verdicts += [run.is_worth_requeueing(2) for _ in range(3)]
    assert verdicts == [True, True, True, False]


def packed(project, **options):
    archive = project.temp / "workdir.tar"
    with open(archive, "wb") as file:
        workdir.pack(project.folder, file, **options)
    return archive


def test_the_shipped_workdir_honours_ignore_files_and_hides_secrets(project, tmp_path):
    left_out = [
        "a.log",
        "lib/cache/x",
        ".git/HEAD",
        ".venv/x",
        "env/pyvenv.cfg",
        "r/run.json",
        "r/status.json",
        "big.bin",
    ]
    for name in (*left_out, "lib/keep.log", "lib/net.py"):
        project.write(name, "")
    ignore_files = {".gitignore": "*.log", "lib/.gitignore": "cache/\n!keep.log", ".launchignore": "*.bin"}
    for name, text in {**ignore_files, "job.yaml": "env: {KEY: s3cr3t}"}.items():
        project.write(name, text)
    (project.folder / "data").symlink_to("../outside")

    unpack(packed(project, secrets=Secrets({"KEY": "s3cr3t"})), tmp_path / "copy")
    names = {str(path.relative_to(tmp_path / "copy")) for path in (tmp_path / "copy").rglob("*")}
    assert names == {*ignore_files, "job.yaml", "lib", "lib/keep.log", "lib/net.py", "data"}
    assert (tmp_path / "copy/job.yaml").read_text() == "env: {KEY: <secret KEY>}"
    assert os.readlink(tmp_path / "copy/data") == str(tmp_path / "outside")


def test_a_workdir_that_is_too_large_gives_size_limit_and_the_largest_folders(project):
    project.write("data/a", "x" * (3 << 20))
    project.write("ckpt/b", "x" * (1 << 20))
    with pytest.raises(
        InputError, match=r"holds 4.0 MiB, and at most 2.0 MiB .* data \(3.0 MiB\), ckpt \(1.0 MiB\)"
    ):
        packed(project, limit=2 << 20)


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    with tarfile.open(tmp_path / "bad.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("../escaped"))
    with pytest.raises(LaunchError, match="outside the destination"):
        unpack(tmp_path / "bad.tar", tmp_path / "copy")
    assert not (tmp_path / "escaped").exists()
