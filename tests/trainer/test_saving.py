"""Checkpoints that are written beside the training."""

import contextlib
import errno
import threading

import numpy as np
import pytest

from ranklaunch_worker.saving import ckpt_file
from trainer_run import Run, contents

PARAMS = {"steps": 6, "checkpoint_every": 2, "batch_norm": True, "mode": "pynative"}


@pytest.mark.parametrize("slice_kib", [None, 1])
def test_the_model_file_has_mindspores_own_bytes(tmp_path, monkeypatch, slice_kib):
    import mindspore as ms
    from mindspore.train import serialization

    assert ckpt_file.SLICE_BYTES == 1024 * serialization.SLICE_SIZE
    if slice_kib:
        monkeypatch.setattr(serialization, "SLICE_SIZE", slice_kib)
        monkeypatch.setattr(ckpt_file, "SLICE_BYTES", 1024 * slice_kib)
    rng = np.random.default_rng(0)
    tensors = {
        f"größe.{kind}.{shape}": ms.Tensor(100 * rng.random(shape), ms.float32).astype(kind)
        for kind in (ms.float32, ms.float16, ms.bfloat16, ms.float64, ms.int32, ms.int64, ms.uint8, ms.bool_)
        for shape in ((), (1,), (127,), (128,), (3, 130, 2, 11))
    }
    listed = [{"name": name, "data": tensor} for name, tensor in tensors.items()]
    ms.save_checkpoint(listed, str(tmp_path / "theirs.ckpt"), crc_check=True)
    arrays = {name: tensor.asnumpy() for name, tensor in tensors.items()}
    ckpt_file.write(tmp_path / "ours.ckpt", arrays, {name: str(t.dtype) for name, t in tensors.items()})
    assert (tmp_path / "ours.ckpt").read_bytes() == (tmp_path / "theirs.ckpt").read_bytes()


class Slow(Run):
    """Each write but the last begins only when two more steps have changed the weights."""

    def __init__(self, folder):
        super().__init__(folder)
        self.reached = {step: threading.Event() for step in range(1, 7)}

    def report(self, step, **values):
        super().report(step, **values)
        self.reached[step].set()

    @contextlib.contextmanager
    def checkpoint(self, step):
        assert self.reached[min(step + 2, 6)].wait(120), "training waited for the write"
        with super().checkpoint(step) as folder:
            yield folder


def test_training_goes_on_and_leaves_the_snapshot_alone(tmp_path):
    slow = Slow(tmp_path / "slow").train(**PARAMS)
    assert slow.steps("checkpoint") == [2, 4, 6]
    for step in (2, 4):
        stopped = Run(tmp_path / f"stopped-{step}", stop_at=step).train(**PARAMS)
        assert contents(slow.path(step)) == contents(stopped.path(step))


@pytest.mark.parametrize("full_at", [2, 6])
def test_a_full_disk_fails_the_run_and_hands_nothing_over(tmp_path, full_at):
    class Full(Run):
        @contextlib.contextmanager
        def checkpoint(self, step):
            with super().checkpoint(step) as folder:
                if step == full_at:
                    (folder / "model.ckpt").symlink_to("/dev/full")
                yield folder

    run = Full(tmp_path)
    with pytest.raises(OSError) as raised:
        run.train(**PARAMS)
    assert raised.value.errno == errno.ENOSPC
    assert run.steps("checkpoint") == list(range(2, full_at, 2))
    assert run.steps("loss")[-1] <= full_at + 2
    assert run.digest is None


def test_a_validation_that_fails_does_not_cost_its_steps_checkpoint(tmp_path, monkeypatch):
    from ranklaunch_worker.recipes.classification import Classifier

    whole = Run(tmp_path / "whole").train(**PARAMS)
    monkeypatch.setattr(Classifier, "score", lambda *_: 1 / 0)
    broken = Run(tmp_path / "broken")
    with pytest.raises(ZeroDivisionError):
        broken.train(**PARAMS)
    assert broken.steps("checkpoint") == [2, 4, 6]
    assert contents(broken.path(6)) == contents(whole.path(6))
