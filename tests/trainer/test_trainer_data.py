import importlib.util

import numpy as np
import pytest
from sklearn.datasets import load_digits

from ranklaunch_worker.recipes import uci_digits
from ranklaunch_worker.recipes.digits.data import Pixels
from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.data import Loader, stack, validation_share
from trainer_run import batch_of

TRAINING, HELD_OUT = uci_digits.load()
WITH_DROPOUT = Pixels(TRAINING, width=200, dropout=0.25)


class Numbers(list):
    def sample(self, index, rng):
        return [np.array(self[index])]


def test_the_split_holds_each_of_scikit_learns_digits_once():
    digits = load_digits()
    assert np.array_equal(HELD_OUT.images * 16, digits.images[::5])
    assert np.array_equal(HELD_OUT.labels, digits.target[::5])
    assert np.array_equal(TRAINING.images * 16, np.delete(digits.images, np.s_[::5], axis=0))
    assert np.array_equal(TRAINING.labels, np.delete(digits.target, np.s_[::5]))


def test_missing_scikit_learn_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match="pip install scikit-learn"):
        uci_digits.load()


def test_no_sample_is_seen_twice_in_an_epoch():
    loaders = [Loader(Numbers(range(103)), 5, seed=0, rank=rank, world_size=4) for rank in range(4)]
    first, second = (
        [index for step in steps for loader in loaders for index in loader.indices(step)]
        for steps in (range(1, 6), range(6, 11))
    )
    assert len(set(first)) == len(set(second)) == 100
    assert first != second


def test_the_seed_changes_the_order():
    assert Loader(WITH_DROPOUT, 8, 0, 0, 1).indices(1) != Loader(WITH_DROPOUT, 8, 1, 0, 1).indices(1)


@pytest.mark.parametrize("world_size", [2, 3, 8])
@pytest.mark.parametrize("step", [1, 59, 60, 1000])
def test_the_global_batch_does_not_depend_on_the_world_size(world_size, step):
    whole = batch_of(Loader(WITH_DROPOUT, 24, 7, 0, 1), step)
    shards = [
        batch_of(Loader(WITH_DROPOUT, 24 // world_size, 7, rank, world_size), step)
        for rank in range(world_size)
    ]
    for column, expected in enumerate(whole):
        assert np.array_equal(np.concatenate([shard[column] for shard in shards]), expected)


def test_dropout_masks_repeat_but_differ_by_step_and_sample():
    loader = Loader(WITH_DROPOUT, len(WITH_DROPOUT), 0, 0, 1)
    first, second, again = (batch_of(loader, step)[2][np.argsort(loader.indices(step))] for step in (1, 2, 1))
    assert np.array_equal(first, again)
    assert (first != second).any(axis=1).all()
    assert len(np.unique(first, axis=0)) == len(first)
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.01)


def test_validation_has_no_dropout():
    assert len(WITH_DROPOUT.sample(0, None)) == 2


def test_a_batch_larger_than_the_data_is_refused():
    with pytest.raises(UsageError, match="batch_size to 25 or less"):
        Loader(Numbers(range(103)), 26, 0, 0, 4)


@pytest.mark.parametrize(("size", "batch_size", "world_size"), [(360, 32, 1), (360, 12, 7), (3, 4, 8)])
def test_validation_counts_each_sample_once(size, batch_size, world_size):
    shares = np.array([validation_share(size, batch_size, rank, world_size) for rank in range(world_size)])
    assert shares.shape[2] == batch_size
    assert sorted(shares[shares < size]) == list(range(size))
    assert shares.size < size + batch_size * world_size


def test_only_arrays_and_numbers_are_stacked_and_as_float32():
    numbers, arrays = stack([[0.5, np.ones(2), "name"], [1.5, np.ones(2), "other"]])
    assert (numbers.tolist(), arrays.shape, arrays.dtype) == ([0.5, 1.5], (2, 2), np.float32)
    with pytest.raises(UsageError, match="resize them to one"):
        stack([[np.ones(2)], [np.ones(3)]])
