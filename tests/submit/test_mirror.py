"""A mirror in a store that is slow or down, and the one driver that may write it."""

import asyncio
import json
import os
import shutil
import threading
from pathlib import Path

import pytest

from harness import wait_until
from ranklaunch.control.events import Finish
from ranklaunch.driver import mirroring
from ranklaunch.driver.recorder import Recorder
from ranklaunch.errors import InputError
from ranklaunch.spec.loading import load_spec
from ranklaunch.store import parts
from ranklaunch.store.mirror import Mirror, download
from ranklaunch.store.mirror_claim import Claim, TakenOver
from ranklaunch.store.objects import Location, StoreUnavailable
from ranklaunch.store.run import RunFolder
from ranklaunch.submit import one_driver
from views.written_run import WrittenRun, launch


class Mirrored(WrittenRun):
    def __init__(self, folder):
        super().__init__(folder / "run")
        self.writer.record_start({}, {})
        self.storage = str(folder / "store")
        self.stored = RunFolder(Path(self.storage, self.run.record()["id"]))
        self.url, self.location = f"file://{self.stored.path}", Location(str(self.stored.path), {})
        self.mirror = Mirror(self.run, self.location)

    def save(self, step, data=b"weights", best=None):
        """As a driver does with `keep: 1`."""
        self.checkpoint(step, {"net.ckpt": data})
        self.update(best_step=best, scores={} if best is None else {best: 1 / best})
        for other in set(self.run.checkpoints.steps()) - {step, best}:
            self.run.checkpoints.prune(other)

    def stored_steps(self):
        return [checkpoint.step for checkpoint in self.stored.checkpoints.whole()]

    def has_all_files(self):
        names = parts.sizes(self.path, parts.EVERYTHING)
        return names == parts.sizes(self.stored.path, parts.EVERYTHING) and all(
            (self.path / name).read_bytes() == (self.stored.path / name).read_bytes() for name in names
        )

    def await_beats(self):
        for _ in range(2):
            wait_until(self.stored.is_run, "the mirror has its records")
            before = self.stored.stored_status()["heartbeat"]
            wait_until(lambda old=before: self.stored.stored_status()["heartbeat"] != old, "it beats")

    def mirroring(self):
        recorder = Recorder(load_spec(self.run.spec_file), self.writer, pytest.fail)
        return mirroring.Mirroring(self.storage, {}, recorder), recorder


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_RUNS_DIR", str(tmp_path / "elsewhere"))
    monkeypatch.setattr(mirroring, "_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(mirroring, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(one_driver, "_POLL_SECONDS", 0.01)
    made = Mirrored(tmp_path)
    yield made
    made.writer.close()


@pytest.fixture
def before_each(monkeypatch):
    """Calls a function with the name, before each such change to the store."""

    def install(change, hook):
        original = getattr(Claim, change)

        def hooked(claim, *args):
            hook(args[1] if change == "upload" else args[0])
            original(claim, *args)

        monkeypatch.setattr(Claim, change, hooked)

    return install


def fail(name):
    raise ConnectionError(f"the store is down at {name}")


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("has_ended", [False, True], ids=["first push", "last push"])
@pytest.mark.parametrize("name", ["checkpoints/5/net.ckpt", "outputs/rank-0/video", "workdir.tar"])
def test_a_run_stays_live_through_a_long_upload_and_cannot_be_resumed(run, before_each, name, has_ended):
    run.save(5)
    (run.path / name).parent.mkdir(parents=True, exist_ok=True)
    (run.path / name).write_bytes(b"weights")
    hangs, may_go_on = threading.Event(), threading.Event()
    keeper, recorder = run.mirroring()

    def hang(uploaded):
        if uploaded == name:
            hangs.set()
            may_go_on.wait()

    def look_while_the_upload_hangs():
        try:
            wait_until(hangs.is_set, "the upload has begun")
            run.await_beats()
            assert json.loads(launch("status", run.url, "--json").out)["state"] == "running"
            refused = launch("resume", run.url)
            assert refused.code == 2 and "is still running" in refused.err
        finally:
            may_go_on.set()

    async def drive():
        if has_ended:
            recorder.finish(Finish("succeeded", 0, None))
        pushing = asyncio.ensure_future(keeper.catch_up(60) if has_ended else keeper.keep_up())
        await asyncio.to_thread(look_while_the_upload_hangs)
        if has_ended:
            assert await pushing
        else:
            pushing.cancel()
            recorder.finish(Finish("succeeded", 0, None))
            assert await keeper.catch_up(60)

    before_each("upload", hang)
    asyncio.run(drive())
    assert run.stored.stored_status()["state"] == "succeeded" and run.has_all_files()


def test_a_mirror_shows_the_end_only_once_it_has_every_file(run, before_each):
    run.log(b"the last line\n")
    run.update(state="failed", exit_code=1)
    states = []

    def look(_):
        run.mirror.beat()
        states.append(run.stored.stored_status()["state"])

    before_each("upload", look)
    run.mirror.push(everything=False)
    run.save(5)
    run.mirror.push(everything=True)
    run.mirror.beat()
    assert states == ["running"] * 4 and run.has_all_files()
    assert run.stored.status_file.read_bytes() == run.run.status_file.read_bytes()


def test_a_mirror_that_vanished_is_sent_again(run):
    run.log(b"a line\n")
    run.save(5)
    run.mirror.push(everything=True)
    shutil.rmtree(run.storage)
    run.mirror.beat()
    run.update(state="succeeded")
    run.mirror.push(everything=True)
    assert run.stored.is_run() and run.has_all_files()


@pytest.mark.parametrize("best", [None, 1, "newest"])
def test_a_store_slower_than_the_saves_skips_to_the_newest_and_is_pruned(run, before_each, best):
    seen, sent = [], []

    def save():
        step = max(run.run.checkpoints.steps(), default=0) + 1
        run.save(step, best=step if best == "newest" else best)

    def save_twice_meanwhile(name):
        seen.append(run.stored_steps())
        if name.endswith("net.ckpt"):
            sent.append(int(name.split("/")[1]))
            assert sent[-1] == max(run.run.checkpoints.steps())
            save()
            save()

    save()
    before_each("upload", save_twice_meanwhile)
    before_each("remove", lambda _: seen.append(run.stored_steps()))
    for round_number in range(4):
        run.log(b"%d\n" % round_number, attempt=round_number + 1)
        run.mirror.push(everything=False)
        assert run.stored_steps() == sorted({sent[-1], *([1] if best == 1 else [])})
        assert (run.stored.logs / f"attempt-{round_number + 1}").exists()
    assert len(sent) >= 4 and all(seen[2:])
    assert run.stored.stored_status()["best_step"] == (sent[-1] if best == "newest" else best)


def test_the_best_in_the_store_stays_until_a_better_one_has_arrived(run, before_each):
    run.save(1, best=1)
    run.mirror.push(everything=True)
    run.save(2, best=2)
    run.save(3, best=2)
    before_each("upload", lambda name: name.startswith("checkpoints/2/") and fail(name))
    with pytest.raises(StoreUnavailable):
        run.mirror.push(everything=False)
    run.mirror.beat()
    assert run.stored_steps() == [1, 3]
    assert launch("checkpoint", run.url, "--best").out.strip().endswith("checkpoints/1")
    assert run.stored.stored_status()["scores"] == {"1": 1, "2": 0.5}


@pytest.mark.parametrize(
    ("step", "change", "at", "found"),
    [
        (2, "upload", "manifest.json", b"old"),
        (1, "upload", "manifest.json", b"old"),
        (1, "remove", "checkpoints/1", b"new"),
        (1, "move", "1", b"new"),
    ],
)
def test_an_outage_at_any_point_leaves_a_whole_checkpoint(
    run, before_each, tmp_path, step, change, at, found
):
    run.save(1, b"old")
    run.mirror.push(everything=True)
    run.save(step, b"new")
    outages = [at]
    before_each(change, lambda name: outages and name.endswith(at) and fail(outages.pop()))
    with pytest.raises(StoreUnavailable):
        run.mirror.push(everything=True)
    launch("checkpoint", run.url, "-o", tmp_path / "out.ckpt")
    assert (tmp_path / "out.ckpt").read_bytes() == found

    Mirror(run.run, run.location).push(everything=True)
    assert run.has_all_files() and os.listdir(run.stored.path / "checkpoints") == [str(step)]


def test_a_disk_that_is_not_mounted_costs_the_mirror_no_checkpoint(run, tmp_path):
    run.save(40)
    (run.path / "checkpoints/40").rename(run.path / "checkpoints/kept")
    run.save(50)
    (run.path / "checkpoints").rename(tmp_path / "disk")
    (run.path / "checkpoints").symlink_to(tmp_path / "disk")
    run.mirror.push(everything=True)
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    run.mirror.push(everything=True)
    (tmp_path / "disk").mkdir()
    for step, stored in ((5, [5, 50]), (10, [10, 50]), (60, [60])):  # the job starts over on the bare folder
        run.save(step)
        run.mirror.push(everything=True)
        assert run.stored_steps() == stored
    assert (run.stored.path / "checkpoints/kept/manifest.json").exists()


def test_a_driver_that_was_cut_off_leaves_the_mirror_to_its_successor(run, tmp_path):
    run.save(5)
    keeper, recorder = run.mirroring()

    async def drive():
        assert await keeper.catch_up(0)
        download(run.location, tmp_path / "copy", parts.EVERYTHING)
        Mirror(RunFolder(tmp_path / "copy"), run.location).beat()
        run.save(9)
        recorder.finish(Finish("failed", 1, None))
        return await keeper.catch_up(60)

    assert not asyncio.run(drive())
    assert (run.stored_steps(), run.stored.stored_status()["state"]) == ([5], "running")
    assert recorder.status["mirror"] is None
    assert "another driver has taken over" in run.run.events_file.read_text()


def test_a_takeover_during_an_upload_is_noticed_before_anything_is_removed(run, before_each):
    run.save(5)
    run.mirror.push(everything=True)
    run.save(9)
    before_each("upload", lambda _: Claim(run.location).renew())
    with pytest.raises(TakenOver):
        run.mirror.push(everything=True)
    assert 5 in run.stored_steps()


@pytest.fixture
def copy(run, tmp_path):
    """Pulled while the run is live."""
    run.mirror.push(everything=True)
    return RunFolder(Path(launch("pull", run.url, tmp_path / "copy").out.strip()))


def beats_at_each_look(run, monkeypatch, **fields):
    """A driver on another machine, whose heartbeat moves on whenever somebody has read it."""
    edit(run.stored.status_file, **fields)

    def look_and_beat(*args):
        steps = download(*args)
        edit(run.stored.status_file, heartbeat=run.stored.stored_status()["heartbeat"] + 1)
        return steps

    monkeypatch.setattr("ranklaunch.store.mirror.download", look_and_beat)


@pytest.mark.parametrize("clock", [-3600, 0, 3600])
def test_a_live_run_is_not_resumed_whatever_its_clock_says(run, copy, monkeypatch, clock):
    heartbeat = run.stored.stored_status()["heartbeat"] + clock
    beats_at_each_look(run, monkeypatch, heartbeat=heartbeat, driver={"host": "far-away", "pid": 1})
    assert "is still running on far-away" in launch("resume", run.url).err
    with pytest.raises(InputError, match="is still running on far-away"):
        one_driver.refuse_second_driver(copy, run.storage, {}, print)


@pytest.mark.parametrize("clock", [-3600, 3600])
def test_a_dead_driver_is_watched_once_whatever_its_clock_said(run, copy, monkeypatch, clock):
    monkeypatch.setattr(one_driver, "_SHORTEST_WATCH_SECONDS", 0.03)
    monkeypatch.setattr(one_driver, "STALE_HEARTBEAT_SECONDS", 0.05)
    edit(run.stored.status_file, heartbeat=run.stored.stored_status()["heartbeat"] + clock)
    told = []
    one_driver.refuse_live_mirror(Location(run.url, {}), told.append)
    one_driver.refuse_second_driver(copy, run.storage, {}, told.append)
    assert len(told) == 1


@pytest.mark.parametrize("progress", [{"attempts": 2}, {"furthest_step": 900}])
def test_only_a_copy_that_is_behind_its_mirror_is_refused(run, copy, tmp_path, progress):
    edit(run.stored.status_file, state="stopped", **progress)
    with pytest.raises(InputError, match=f"gone further elsewhere.* Resume {run.url},"):
        one_driver.refuse_second_driver(copy, run.storage, {}, pytest.fail)
    one_driver.refuse_second_driver(copy, str(tmp_path / "another store"), {}, pytest.fail)
    one_driver.refuse_second_driver(run.run, run.storage, {}, pytest.fail)
    edit(copy.status_file, **progress)
    one_driver.refuse_second_driver(copy, run.storage, {}, pytest.fail)
