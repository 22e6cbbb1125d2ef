"""Pix2Pix in the real trainer."""

import numpy as np
import pytest
from PIL import Image
from tiny_pix2pix import tiny_params

from trainer_run import Run, contents, job_params, model_in


def train(folder, params, resume=None, **overrides):
    return Run(folder, resume, recipe="pix2pix").train(**params | overrides)


@pytest.fixture(scope="module")
def params(tmp_path_factory):
    """The published job's, made small, with dropout to put the resume to the test."""
    small = tiny_params(tmp_path_factory.mktemp("facades")) | {"depth": 6, "image_size": 64, "dropout": 0.5}
    return job_params("pix2pix_facades_8p", **small, steps=4, batch_size=4, checkpoint_every=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory, params):
    return train(tmp_path_factory.mktemp("run"), params)


def evaluate(folder, params, run, **overrides):
    found = train(folder, params, pretrained=run.path(4) / "model.ckpt", evaluate=True, **overrides)
    return found.metrics["val/l1", 0], found.images


def test_the_published_job_trains_both_nets_and_validates(run):
    for name in ("loss/discriminator", "loss", "loss/gan", "loss/l1"):
        assert run.steps(name) == [1, 2, 3, 4]
    assert run.steps("val/l1") == run.steps("val/psnr") == [4]
    assert np.isfinite(list(run.metrics.values())).all()
    before, after = model_in(run.path(3)), model_in(run.path(4))
    assert {name.split(".")[0] for name in after} == {"generator", "discriminator"}
    assert [name for name in after if np.array_equal(before[name], after[name])] == []


def test_each_net_has_an_adam_of_its_own(run):
    with np.load(run.path(4) / "optimizers.npz") as saved:
        for net in ("discriminator", "generator"):
            assert saved[f"{net}/beta1_power"] == pytest.approx(0.5**4)
            moments = [name for name in saved if name.startswith(f"{net}/moment1.")]
            assert moments and all(name.startswith(f"{net}/moment1.{net}.") for name in moments)


def test_sample_images_show_input_output_and_target_under_the_inputs_name(run, params):
    assert set(run.images) == {(name, step) for name in ("1", "2", "10") for step in (2, 4)}
    errors = []
    for name in ("1", "2", "10"):
        source, output, target = np.hsplit(run.images[name, 4].astype(float), 3)
        with Image.open(f"{params['data']}/val/{name}.jpg") as pair:
            np.testing.assert_array_equal(source, pair.crop((40, 0, 80, 40)).resize((64, 64)))
            np.testing.assert_array_equal(target, pair.crop((0, 0, 40, 40)).resize((64, 64)))
        errors.append(np.abs(output - target).mean() / 127.5)
    assert run.metrics["val/l1", 4] == pytest.approx(np.mean(errors), abs=1e-3)


def test_a_resumed_run_ends_with_the_same_bytes(tmp_path, run, params):
    resumed = train(tmp_path, params, run.path(1))
    assert resumed.steps("loss") == [2, 3, 4]
    assert contents(resumed.path(4)) == contents(run.path(4))


def test_the_schedule_counts_epochs_of_the_data(tmp_path, run, params):
    resumed = train(tmp_path, params, run.path(1), steps=3, hold_epochs=0, decay_epochs=4)
    assert [resumed.metrics["lr", step] for step in (2, 3)] == pytest.approx([2e-4, 1.5e-4])


def test_a_score_depends_on_neither_the_batch_nor_the_other_samples(tmp_path, run, params):
    own, _ = evaluate(tmp_path, params, run)
    assert own == run.metrics["val/l1", 4]
    # Instance norm cannot see the rest of a batch, nor any sample before it.
    as_instances, _ = evaluate(tmp_path, params, run, norm="instance", validation_batch_size=3)
    assert as_instances == pytest.approx(own, rel=1e-5)
    alone, together = (
        evaluate(tmp_path, params, run, validation_statistics="running", validation_batch_size=size)[0]
        for size in (1, 3)
    )
    assert alone == pytest.approx(together, rel=1e-5) and alone != pytest.approx(own, rel=1e-5)


def test_the_test_split_can_be_scored_without_the_others(tmp_path, run, params):
    data = tmp_path / "facades"
    (data / "test").mkdir(parents=True)
    Image.new("RGB", (80, 40)).save(data / "test" / "house.jpeg")
    _, images = evaluate(tmp_path, params, run, data=data, validation_split="test")
    assert list(images) == [("house", 0)]


@pytest.mark.slow
def test_compiled_in_mixed_precision_it_follows_the_float32_run(tmp_path, run, params):
    mixed = train(tmp_path, params, steps=2, mode="graph", amp="O2", loss_scale=128)
    assert mixed.metrics["overflow", 1] == mixed.metrics["overflow", 2] == 0
    for name in ("loss/discriminator", "loss/gan", "loss/l1"):
        assert mixed.metrics[name, 2] == pytest.approx(run.metrics[name, 2], rel=0.02)
