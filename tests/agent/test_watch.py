"""Which watched files count as finished, which belong together, and of which step they are."""

import os
import signal

import pytest

from ranklaunch.agent.checkpoints.watch import CheckpointWatch
from ranklaunch.agent.output.step_counter import StepCounter
from ranklaunch.store.checkpoints import Checkpoint, StoredFile
from ranklaunch.wire.orders import WatchOrder

KILLED = [-signal.SIGKILL, -signal.SIGSEGV, 128 + signal.SIGKILL]


@pytest.fixture
def watch(tmp_path):
    return CheckpointWatch(WatchOrder(str(tmp_path), "*.bin"))


@pytest.mark.parametrize("exit_code", KILLED)
def test_a_file_that_only_the_scripts_death_closed_is_left(watch, tmp_path, exit_code):
    with open(tmp_path / "half.bin", "wb", buffering=0) as file:
        file.write(b"ha")
        assert not watch.finished_files(None)
    assert not watch.finished_files(None)  # the script is dead, and the news is on its way
    assert not watch.finished_files(exit_code)


@pytest.mark.parametrize("exit_code", KILLED)
def test_only_what_was_closed_before_our_own_signal_is_taken(watch, tmp_path, exit_code):
    (tmp_path / "whole.bin").write_text("whole")
    with open(tmp_path / "half.bin", "wb", buffering=0) as file:
        file.write(b"ha")
        watch.look_before_signal()
    watch.finished_files(None)
    assert list(watch.finished_files(exit_code)) == [tmp_path / "whole.bin"]


def test_a_script_that_ends_by_itself_keeps_what_it_was_seen_to_close(watch, tmp_path):
    (tmp_path / "whole.bin").write_text("whole")
    watch.finished_files(None)
    assert list(watch.finished_files(1)) == [tmp_path / "whole.bin"]


class Script:
    """Logs and saves, a second apart, and shows the checkpoints that would come of it."""

    def __init__(self, folder):
        (folder / "staging").mkdir()
        self.watch, self.counter = CheckpointWatch(WatchOrder(str(folder), "*.ckpt")), StepCounter()
        self.folder, self.now, self.stored = folder, 1000.0, {}

    def log(self, step):
        self.now += 1
        self.watch.steps.note(step, self.now)

    def save(self, *names, exit_code=None):
        self.now += 1
        for name in names:
            self.now += 0.01
            (path := self.folder / name).unlink(missing_ok=True)
            path.write_text(name)
            os.utime(path, (self.now, self.now))
            path.chmod(0o400)
        for save in self.watch.saves_to_stage(exit_code, self.counter):
            self.stored[save.step] = self.watch.stage(save, self.folder / "staging")[2]
        return self.stored


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


def test_a_score_in_a_name_is_no_step(script):
    for name in ("unet34_ep1_iou0.93.ckpt", "unet34_ep2_iou0.88.ckpt"):
        script.save(name)
    assert script.stored == {1: ["unet34_ep1_iou0.93.ckpt"], 2: ["unet34_ep2_iou0.88.ckpt"]}


def test_saves_whose_names_tell_no_step_are_numbered_in_their_order_and_that_is_told(script):
    for epoch in (9, 10, 11):
        script.save(f"yolo_{epoch}_64.ckpt")
    assert script.stored == {1: ["yolo_9_64.ckpt"], 2: ["yolo_10_64.ckpt"], 3: ["yolo_11_64.ckpt"]}
    assert script.watch.counts_saves


def test_saves_between_two_log_lines_keep_their_own_steps(script):
    script.log(500)
    for step in (500, 600, 700):
        script.save(f"iter{step}.ckpt")
    assert list(script.stored) == [500, 600, 700]


def test_a_name_that_counts_sink_rounds_yields_to_the_log(script):
    script.counter.epoch_length = 1000
    for step in (40, 80):
        script.log(step)
        script.save(f"llm-{step // 4}_4.ckpt")
    assert list(script.stored) == [40, 80]


def test_half_a_set_is_held_back_until_it_is_whole_or_training_goes_on(script):
    script.log(10)
    script.save("actor_a.ckpt", "critic_a.ckpt", "best.ckpt")
    script.log(20)
    assert list(script.save("actor_a.ckpt")) == [10] and script.watch.held_back.step == 20
    assert script.save("critic_a.ckpt")[20] == ["actor_a.ckpt", "critic_a.ckpt"]
    script.log(30)
    assert list(script.save("actor_a.ckpt", exit_code=-9)) == [10, 20]
    script.log(31)
    assert list(script.save()) == [10, 20, 30]


def test_numbered_shards_of_one_save_stay_together(script):
    script.log(8)
    assert script.save("part-1-of-2.ckpt", "part-2-of-2.ckpt") == {
        8: ["part-1-of-2.ckpt", "part-2-of-2.ckpt"]
    }


@pytest.mark.parametrize(
    ("sizes", "choices"),
    [
        ({"optimizer.ckpt": 9, "net.ckpt": 5, "best.ckpt": 6, "log.txt": 99}, ["net.ckpt"]),
        ({"net_9.ckpt": 6, "net_10.ckpt": 5}, ["net_10.ckpt"]),
        ({"teacher.pt": 5, "student.pt": 3, "adamw.pt": 9}, ["teacher.pt", "student.pt"]),
    ],
)
def test_the_weights_are_the_newest_that_no_name_rules_out(tmp_path, sizes, choices):
    files = tuple(StoredFile(name, size, "") for name, size in sizes.items())
    assert Checkpoint(1, tmp_path, files, 0).weights_files_of(0) == choices
