"""Copies of a run folder and of a workdir: excerpts, the mirror, and the shipped archive."""

import hashlib
import os
import tarfile

import pytest

from ranklaunch.errors import InputError, LaunchError
from ranklaunch.node.files import unpack
from ranklaunch.store import parts, workdir
from ranklaunch.store.checkpoints import StoredFile
from ranklaunch.store.logs import Source
from ranklaunch.store.mirror import Mirror, download
from ranklaunch.store.objects import Location, StoreUnavailable, s3_options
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


def save(writer, step, data=b"weights" * 30):
    store = writer.run.checkpoints
    store.incoming("x").mkdir(parents=True)
    (store.incoming("x") / "zz.ckpt").write_bytes(data)
    file = StoredFile("zz.ckpt", len(data), hashlib.sha256(data).hexdigest())
    store.commit(store.incoming("x"), [file], {"step": step, "attempt": 1, "parts": 0}, set_aside=False)


def contents(folder):
    return {
        name: (folder / name).read_bytes()
        for name in (*parts.sizes(folder, parts.EVERYTHING), *parts.RECORDS)
    }


def test_small_excerpts_add_up_to_the_folder_as_it_changes(writer, tmp_path, monkeypatch):
    monkeypatch.setattr(excerpts, "EXCERPT_BYTES", 100)
    copy = tmp_path / "copy"
    copy.mkdir()
    for step in (1, 2):
        save(writer, step)
        if step == 2:
            writer.run.checkpoints.prune(1)
            writer.add_log(Source(1, 0, "stdout"), 2.0, b"more")
        excerpt = {"left": 1}
        while excerpt["left"]:
            log = "noise" + frames.framed(
                *excerpts.cut(writer.run, parts.EVERYTHING, parts.sizes(copy, parts.EVERYTHING))
            )
            excerpt, payload = frames.answer_in(log)
            excerpts.apply(copy, excerpt, payload)
        assert contents(copy) == contents(writer.run.path)
        assert RunFolder(copy).checkpoints.steps() == [step]


def test_an_answer_that_was_cut_short_is_no_answer():
    assert frames.answer_in(frames.framed({"a": 1}, os.urandom(100))[:-9]) is None


def test_an_interrupted_upload_leaves_the_older_checkpoint_and_no_manifest(writer, tmp_path, monkeypatch):
    location = Location(str(tmp_path / "mirror"), {})
    mirror = Mirror(writer.run, location)
    save(writer, 1)
    mirror.push(everything=True)
    save(writer, 2)
    writer.run.checkpoints.prune(1)
    put_file = location.fs.put_file

    def down_at_the_manifest(source, target):
        if target.endswith("manifest.json"):
            raise ConnectionError("the store is down")
        put_file(source, target)

    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(location.fs, "put_file", down_at_the_manifest)
        mirror.push(everything=True)
    assert (tmp_path / "mirror/checkpoints/2/zz.ckpt").exists()
    (tmp_path / "copy").mkdir()
    download(location, tmp_path / "copy", parts.EVERYTHING)
    assert RunFolder(tmp_path / "copy").checkpoints.steps() == [1]

    Mirror(writer.run, location).push(everything=True)
    assert contents(tmp_path / "mirror") == contents(writer.run.path)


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

    unpack(packed(project, markers={"s3cr3t": "<secret KEY>"}), tmp_path / "copy")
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
    with pytest.raises(LaunchError, match="leads outside"):
        unpack(tmp_path / "bad.tar", tmp_path / "copy")
    assert not (tmp_path / "escaped").exists()
