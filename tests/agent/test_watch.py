"""Which watched files count as finished once their script is gone."""

import signal

import pytest

from ranklaunch.agent.checkpoints.watch import CheckpointWatch

KILLED = [-signal.SIGKILL, -signal.SIGSEGV, 128 + signal.SIGKILL]


@pytest.fixture
def watch(tmp_path):
    return CheckpointWatch(tmp_path, "*.bin", [], 0)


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
