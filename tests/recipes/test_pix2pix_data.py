"""Pix2Pix's parameters, data and metric."""

import numpy as np
import pytest
from PIL import Image
from tiny_pix2pix import tiny_params

from ranklaunch_worker.recipes.catalog import check_params
from ranklaunch_worker.recipes.pix2pix import metric
from ranklaunch_worker.recipes.pix2pix.params import Pix2PixParams
from ranklaunch_worker.session import UsageError
from trainer_run import Run, job_params


def load(split, **params):
    from ranklaunch_worker.recipes.pix2pix import data

    return data.load(Pix2PixParams.parse(params), split)


def one_pair(folder, left, right):
    (folder / "train").mkdir()
    Image.fromarray(np.hstack([left, right]).astype(np.uint8)).save(folder / "train" / "1.PNG")


@pytest.mark.parametrize(
    ("params", "name", "remedy"),
    [
        ({"image_size": 64}, "image_size", "set depth to 6"),
        ({"image_size": 48}, "image_size", "multiple of 32"),
        ({"load_size": 255}, "load_size", "at least image_size"),
        ({"depth": 5, "dropout": 0.5}, "dropout", "raise depth"),
        ({"init": "constant", "init_gain": 0.1}, "init_gain", "no effect"),
        ({"norm": "instance", "validation_statistics": "running"}, "validation_statistics", "keeps none"),
        ({"validation_batch_size": 2}, "validation_batch_size", "validation_statistics: running"),
        ({"input_half": "left"}, "input_half", "without data"),
        ({"validation_split": "test"}, "validation_split", "without data"),
    ],
)
def test_parameters_that_do_not_fit_together_are_refused(params, name, remedy):
    [(found, message)] = check_params("pix2pix", params)
    assert found == name and remedy in message


def test_the_right_half_is_the_input_unless_asked_otherwise(tmp_path):
    one_pair(tmp_path, np.full((40, 50, 3), (255, 0, 51)), np.full((40, 50, 3), (0, 255, 204)))
    left, right = (
        np.broadcast_to(np.reshape(rgb, (3, 1, 1)), (3, 256, 256)) for rgb in ([1, -1, -0.6], [-1, 1, 0.6])
    )
    for rng in (None, np.random.default_rng(0)):
        np.testing.assert_allclose(load("train", data=tmp_path).sample(0, rng), [right, left], atol=1e-6)
    other_way = load("train", data=tmp_path, input_half="left")
    np.testing.assert_allclose(other_way.sample(0, None), [left, right], atol=1e-6)


def test_both_halves_share_one_crop_and_flip(tmp_path):
    rows, columns = np.mgrid[:35, :35]  # 32 * 286 // 256, so that nothing is resized
    where = np.dstack([rows, columns, np.zeros_like(rows)])
    one_pair(tmp_path, 255 - where, where)
    pairs, seen = load("train", data=tmp_path, image_size=32, depth=5), set()
    for seed in range(300):
        source, target = pairs.sample(0, np.random.default_rng(seed))
        np.testing.assert_allclose(target, -source, atol=1e-6)
        pixels = metric.side_by_side(source)
        top, left, is_flipped = pixels[..., 0].min(), pixels[..., 1].min(), pixels[0, 0, 1] > pixels[0, 1, 1]
        crop = where[top : top + 32, left : left + 32]
        np.testing.assert_array_equal(pixels, crop[:, ::-1] if is_flipped else crop)
        seen.add((top, left, is_flipped))
    assert len(seen) == 4 * 4 * 2
    assert Pix2PixParams().side_before_crop == 286


def test_dropout_masks_follow_from_the_samples_generator(tmp_path):
    tiny_params(tmp_path)
    pairs = load("train", data=tmp_path, dropout=0.25)
    masks, again, other = (pairs.sample(0, np.random.default_rng(seed))[2:] for seed in (1, 1, 2))
    assert [mask.shape for mask in masks] == [(512, 4, 4), (512, 8, 8), (512, 16, 16)]
    assert all(map(np.array_equal, masks, again)) and not any(map(np.array_equal, masks, other))
    np.testing.assert_allclose(np.unique(masks[2]), [0, 4 / 3], rtol=1e-6)
    assert masks[2].mean() == pytest.approx(1, abs=0.01)
    assert len(pairs.sample(0, None)) == 2


def test_pictures_are_in_numeric_order_and_stray_files_are_counted(tmp_path, capsys):
    tiny_params(tmp_path)
    for stray in (".DS_Store", "._1.jpg", "3.tif"):
        (tmp_path / "val" / stray).write_text("no picture")
    pairs = load("val", data=tmp_path)
    assert [pairs.name(index) for index in range(len(pairs))] == ["1", "2", "10"]
    assert f"no JPEG or PNG file (1, such as {tmp_path}/val/3.tif)" in capsys.readouterr().err


def test_the_demonstration_holds_out_whole_tiles_of_every_photo():
    training, held_out = (load(split, image_size=64, depth=6) for split in ("train", "val"))
    names = [{pair.name for pair in each.pairs} for each in (training, held_out)]
    assert [len(each) for each in names] == [166, 40] and not names[0] & names[1]
    assert {name.split("_")[0] for name in names[1]} == {"astronaut", "chelsea", "coffee", "rocket"}
    grey, colour = held_out.sample(20, None)
    brightness = np.tensordot([0.299, 0.587, 0.114], colour, 1)
    np.testing.assert_allclose(grey, [brightness] * 3, atol=1 / 127.5)


def test_the_jobs_are_valid_and_the_published_one_has_the_zoos_settings():
    published = job_params("pix2pix_facades_8p")
    assert check_params("pix2pix", published) == check_params("pix2pix", job_params("pix2pix_2p")) == []
    params = Pix2PixParams.parse(published)
    assert (params.optimizer, params.lr, params.momentum, params.weight_decay) == ("adam", 2e-4, 0.5, 0)


def test_l1_and_psnr_of_a_worked_case():
    target = np.zeros((3, 2, 2), np.float32)
    output = target.copy()
    output[:, 0, 0] = -0.4  # a quarter of the values, off by a fifth of the range: the mean square is 0.01
    assert metric.errors(output, target) == pytest.approx({"l1": 0.1, "psnr": 20})
    assert metric.errors(target, target) == {"l1": 0, "psnr": 100}


def emptied(folder):
    for path in (folder / "train").iterdir():
        path.unlink()


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda folder: folder.rename(folder.with_name("moved")), "facades does not exist"),
        (lambda folder: (folder / "train").rename(folder / "trainA"), "train does not exist"),
        (lambda folder: (folder / "val").rename(folder / "test"), "val does not exist"),
        (emptied, "train holds no pictures"),
        (lambda folder: Image.new("RGB", (40, 40)).save(folder / "val" / "1.jpg"), "1.jpg is 40x40"),
    ],
)
def test_a_wrong_layout_is_refused_before_training(tmp_path, spoil, problem):
    params = tiny_params(tmp_path / "facades")
    spoil(tmp_path / "facades")
    run = Run(tmp_path, recipe="pix2pix")
    with pytest.raises(UsageError, match=f"{problem}.*Expected.*side by side"):
        run.train(**params)
    assert not run.events


def test_a_broken_image_is_named(tmp_path):
    params = tiny_params(tmp_path / "facades")
    broken = tmp_path / "facades" / "train" / "5.jpg"
    broken.write_bytes(broken.read_bytes()[:700])
    with pytest.raises(UsageError, match=r"train/5\.jpg cannot be read"):
        Run(tmp_path, recipe="pix2pix").train(**params, batch_size=8)
