"""A run folder is its owner's alone, nothing in it leads outside, and it may be moved."""

import io
import json
import os
import shutil
import stat
import tarfile
from pathlib import Path

import pytest

from ranklaunch.agent.host.input_cache import CacheEntry
from ranklaunch.api import jobs
from ranklaunch.errors import LaunchError
from ranklaunch.spec.loading import load_spec
from ranklaunch.store import mirror, parts, workdir
from ranklaunch.store.objects import Location
from ranklaunch.store.run import RunFolder
from ranklaunch.submit import excerpts, handles, slurm
from ranklaunch.submit.order import Order
from ranklaunch.submit.ray_jobs import RayRun
from views.written_run import WrittenRun, launch

SECRET = b"a file that is none of the run's business"


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/job.yaml").write_text("run: python train.py\ninputs: {data: train.py}")
    (tmp_path / "project/train.py").write_text("pass")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.delenv("LAUNCH_RUNS_DIR", raising=False)
    before = os.umask(0)
    yield
    os.umask(before)


@pytest.fixture
def outside(tmp_path):
    """A file that must be neither changed nor copied."""
    file = tmp_path / "outside" / "file"
    file.parent.mkdir()
    file.write_bytes(SECRET)
    file.chmod(0o640)
    yield file
    assert (os.listdir(file.parent), file.read_bytes(), mode(file)) == (["file"], SECRET, 0o640)
    others = (path for path in tmp_path.rglob("*") if path.is_file() and not path.is_symlink())
    assert [path for path in others if path.read_bytes() == SECRET] == [file]


@pytest.fixture
def written(tmp_path):
    made = WrittenRun(tmp_path / "run")
    made.writer.record_start({}, {})
    made.log(b"a line\n")
    made.checkpoint(1, {"model.ckpt": b"weights"})
    made.end(state="stopped")
    return made


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def ready(folder=None, overrides=()):
    job = jobs.new_job(load_spec(Path("job.yaml"), overrides), None, overrides, folder)
    job.writer.close()
    return job


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    path.symlink_to(target)


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_every_folder_of_a_run_is_private(tmp_path, written):
    given, given_to_pull = tmp_path / "given", tmp_path / "given to pull"
    given.mkdir()
    given_to_pull.mkdir()
    folders = [ready().writer.run.path, ready(given).writer.run.path, tmp_path / "mirror"]
    mirror.Mirror(written.run, Location(str(tmp_path / "mirror"), {})).push(everything=True)
    for folder in (tmp_path / "pulled", given_to_pull):
        folders.append(Path(launch("pull", f"file://{tmp_path}/mirror", folder).out.strip()))
    submitted = RayRun("http://127.0.0.1:1/job-1", tmp_path / "copy")  # never asked anything
    with Order.of(load_spec(Path("job.yaml")), []).remembered_in(submitted):
        folders += [submitted.path, handles.open_run(f"file://{tmp_path}/mirror").path]
    assert [mode(folder) for folder in folders] == [0o700] * 7


def test_a_folder_that_cannot_be_made_private_is_a_warning(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    (tmp_path / "shared").mkdir()
    monkeypatch.setattr(Path, "chmod", refuse)
    assert f"others may read {tmp_path}/shared" in ready(tmp_path / "shared").warnings[-1]


@pytest.mark.parametrize("name", ["../../../outside/file", "{outside}", "link", "folder/file", "a\0b"])
def test_a_manifest_that_leads_outside_makes_its_checkpoint_damaged(written, outside, name):
    folder = written.checkpoint(2, {"model.ckpt": SECRET})
    (folder / "model.ckpt").unlink()
    link(folder / "link", outside)
    link(folder / "folder", outside.parent)
    (entry,) = json.loads((folder / "manifest.json").read_text())["files"]
    edit(folder / "manifest.json", files=[entry | {"name": name.format(outside=outside)}])
    assert [checkpoint["step"] for checkpoint in written.run.status()["checkpoints"]] == [1]
    copied = launch("checkpoint", written.path, "-o", "out.ckpt")
    assert "step 2 is damaged" in copied.err and Path("out.ckpt").read_bytes() == b"weights"


def test_no_kind_of_copy_follows_a_link_out_of_the_run(written, outside, tmp_path):
    for name in ("checkpoints/1/extra", "outputs/rank-0/a", "logs/attempt-1/rank-1.stdout", "events.jsonl"):
        link(written.path / name, outside)
    for name in ("checkpoints/1/folder", "images/step-1"):
        link(written.path / name, outside.parent)
    link(written.path / "checkpoints/1/last.ckpt", "model.ckpt")
    launch("checkpoint", written.path, "-o", tmp_path / "a/checkpoints/1")
    launch("pull", f"slurm://{written.path}", tmp_path / "b")
    launch("pull", f"file://{written.path}", tmp_path / "c")
    mirror.Mirror(written.run, Location(str(tmp_path / "d"), {})).push(everything=True)
    excerpts.apply(tmp_path / "e", *excerpts.cut(written.run, parts.EVERYTHING, {}))
    for copy in "abcde":
        assert (tmp_path / copy / "checkpoints/1/model.ckpt").read_bytes() == b"weights"
    assert (tmp_path / "b/checkpoints/1/last.ckpt").read_bytes() == b"weights"


def test_a_record_that_is_a_link_out_of_the_run_is_not_copied(written, outside, tmp_path):
    link(written.run.spec_file, outside)
    for scheme in ("slurm", "file"):
        assert "leads outside" in launch("pull", f"{scheme}://{written.path}", tmp_path / "copy").err
    with pytest.raises(LaunchError, match="leads outside"):
        excerpts.cut(written.run, (), {})


def test_the_owner_may_move_the_checkpoints_to_another_disk(written, tmp_path):
    link(written.path / "checkpoints", (written.path / "checkpoints").rename(tmp_path / "disk"))
    link(written.path / "my notes", tmp_path)
    parts.refuse_links_that_lead_out(written.path)
    launch("pull", f"slurm://{written.path}", tmp_path / "copy")
    assert [len(RunFolder(path).checkpoints.whole()) for path in (written.path, tmp_path / "copy")] == [1, 1]


@pytest.mark.parametrize(
    "name",
    [".reserve", "events.jsonl", "driver.log", "metrics/attempt-2.jsonl", "requests/", "outputs/rank-0/"],
)
def test_no_driver_resumes_a_folder_in_which_it_would_write_through_a_link(outside, name):
    run = ready().writer.run
    link(run.path / name, outside.parent if name.endswith("/") else outside)
    with pytest.raises(LaunchError, match=f"{name.rstrip('/')} is a link that leads outside"):
        jobs.resumed_job(run, None)


def test_a_rank_s_names_and_steps_cannot_place_a_file_outside(written):
    run = written.run
    for name in ("../../../x", "/x", "..", "a\0b"):
        assert run.image_file(1, 0, 5, name).parent == run.path / "images/step-5"
    for place in (
        lambda step: run.image_file(1, 0, step, "a"),
        run.checkpoints.incoming,
        run.stacks_file,
        lambda step: run.checkpoints.commit(run.path / "logs", [], {"step": step}, set_aside=False),
    ):
        with pytest.raises(LaunchError, match="leads outside"):
            place("1/../../../x")


def test_a_run_s_id_cannot_move_its_mirror():
    with pytest.raises(LaunchError, match="leads outside"):
        mirror.mirror_url("s3://bucket/runs", "../elsewhere")


@pytest.mark.parametrize("name", ["../outside/file", "logs/../../outside/file", "{outside}"])
@pytest.mark.parametrize("key", ["gone", "pieces"])
def test_a_head_s_answer_cannot_change_a_file_outside(outside, tmp_path, key, name):
    name = name.format(outside=outside)
    excerpt = {"gone": [], "pieces": [], key: [name if key == "gone" else (name, 0, 1)]}
    with pytest.raises(LaunchError, match="leads outside"):
        excerpts.apply(tmp_path / "copy", excerpt, b"x")


def test_a_store_s_listing_cannot_place_a_file_outside(written, outside, tmp_path, monkeypatch):
    location = Location(str(written.path), {})
    monkeypatch.setattr(location, "files", lambda: {"logs/../../outside/new": {"size": 1}})
    with pytest.raises(LaunchError, match="leads outside"):
        mirror.download(location, tmp_path / "copy", ["logs"])


FILE, SOFT, HARD = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


@pytest.mark.parametrize(
    "members",
    [
        [("../../../../outside/file", FILE, "")],
        [("a", SOFT, "{outside.parent}"), ("a/file", FILE, "")],
        [("a", HARD, "{outside}")],
        [("a", SOFT, "{outside}"), ("b", HARD, "a")],
        [("a", FILE, ""), ("./a", SOFT, "{outside}"), ("b", HARD, "a")],
        [("a", tarfile.FIFOTYPE, "")],
        [],  # which stands for a file that is no archive
    ],
)
def test_a_packed_workdir_cannot_touch_a_file_outside(outside, members):
    run = ready().writer.run
    run.spec_file.write_text(run.spec_file.read_text().replace(os.getcwd(), "/no/such/project"))
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, kind, target in members:
            member = tarfile.TarInfo(name.format(outside=outside))
            member.type, member.linkname, member.mode = kind, target.format(outside=outside), 0o777
            tar.addfile(member)
    run.packed_workdir.write_bytes(archive.getvalue() if members else b"torn")
    with pytest.raises(LaunchError, match=r"cannot unpack .*workdir\.tar: .*--set workdir="):
        jobs.resumed_job(run, None)
    assert [path.name for path in run.path.iterdir() if "workdir" in path.name] == ["workdir.tar"]


def test_an_absolute_name_in_a_packed_workdir_stays_within_it(outside, tmp_path):
    with tarfile.open(tmp_path / "packed", "w") as tar:
        tar.addfile(tarfile.TarInfo(str(outside)))
    workdir.unpack(tmp_path / "packed", tmp_path / "copy")
    assert (tmp_path / "copy" / outside.relative_to("/")).is_file()


def test_the_links_that_a_workdir_has_survive_packing(tmp_path):
    os.link("train.py", "same.py")
    os.symlink(tmp_path / "data", "data")
    with open(tmp_path / "packed", "wb") as archive:
        workdir.pack(Path.cwd(), archive)
    workdir.unpack(tmp_path / "packed", tmp_path / "copy")
    assert (tmp_path / "copy/train.py").samefile(tmp_path / "copy/same.py")
    assert (tmp_path / "copy/data").readlink() == tmp_path / "data"


def test_a_run_that_moved_with_its_project_finds_its_code_and_data(tmp_path):
    name = ready().writer.run.path.name
    moved = Path.cwd().rename(tmp_path / "新的 place")
    job = jobs.resumed_job(RunFolder(moved / "runs" / name), None)
    job.writer.close()
    assert (job.spec.workdir, job.spec.inputs) == (str(moved), {"data": f"{moved}/train.py"})
    assert not any("changed" in warning for warning in job.warnings)


def test_a_run_that_moved_alone_keeps_its_workdir_or_asks_for_one(tmp_path):
    (tmp_path / "other/runs").mkdir(parents=True)
    old = ready().writer.run.path
    run = RunFolder(old.rename(tmp_path / "other/runs" / old.name))
    assert jobs.spec_to_resume(run, []).workdir == os.getcwd()
    code = Path.cwd().rename(tmp_path / "code")
    with pytest.raises(LaunchError, match="workdir"):
        jobs.spec_to_resume(run, [])
    assert jobs.spec_to_resume(run, [f"workdir={code}"]).workdir == str(code)


def test_a_copy_uses_the_code_that_it_carries_and_not_the_original_s(tmp_path, monkeypatch):
    run = ready(tmp_path / "first", [f"storage={tmp_path}/store"]).writer.run
    monkeypatch.chdir(tmp_path)
    shutil.rmtree("project")
    jobs.resumed_job(run, None).writer.close()
    copy = RunFolder(shutil.copytree(run.path, tmp_path / "second"))
    assert jobs.spec_to_resume(copy, []).inputs == {"data": f"{copy.path}/workdir/train.py"}


def test_a_slurm_job_belongs_to_a_moved_folder_and_not_to_a_copy(written, tmp_path):
    slurm.open_handle(f"slurm://{written.path}", None).remember(job="17")
    copy = handles.with_handle(RunFolder(shutil.copytree(written.path, tmp_path / "copy")))
    assert (copy.handle, copy.status()["slurm_job"]) == (f"slurm://{tmp_path}/copy", None)
    moved = handles.with_handle(RunFolder(written.path.rename(tmp_path / "moved")))
    assert (moved.handle, moved.remembered()["job"]) == (f"slurm://{tmp_path}/moved", "17")


def test_metrics_that_cannot_be_read_are_named(written):
    written.run.metrics_file(1).mkdir(parents=True)
    assert "cannot read" in launch("metrics", written.path).err


def test_a_home_that_cannot_hold_the_inputs_names_the_remedy(tmp_path):
    (tmp_path / ".cache").write_text("")  # root may write into a read-only folder, but not into a file
    with pytest.raises(LaunchError, match="LAUNCH_CACHE_DIR"):
        CacheEntry("key", {"HOME": str(tmp_path)}).write([("a", 0, b"")])
