import re

import numpy as np
import pytest
import safetensors.numpy
import tiny_midas as tiny

from ranklaunch_worker.recipes.midas.names import adapted
from ranklaunch_worker.session import UsageError
from trainer_run import Run, contents, job_params, model_in

NORM = ("gamma", "beta", "moving_mean", "moving_variance")


def zoo_shapes(width, blocks):
    """Every tensor of a checkpoint of the zoo's."""
    shapes, features, groups = {"backbone_conv.weight": (width, 3, 7, 7)}, 4 * width, width // 2
    norms, biased, inputs = {"backbone_bn": width}, {}, width
    for stage, count in enumerate(blocks, 1):
        size = features << (stage - 1)
        shapes[f"backbone_layer{stage}.0.down_sample.conv.weight"] = (size, inputs, 1, 1)
        norms[f"backbone_layer{stage}.0.down_sample.bn"] = size
        for number in range(count):
            block = f"backbone_layer{stage}.{number}"
            shapes[f"{block}.conv1.weight"] = (size, inputs, 1, 1)
            for group in range(groups):
                shapes[f"{block}.conv2.convs.{group}.weight"] = (size // groups, size // groups, 3, 3)
            shapes[f"{block}.conv3.weight"] = (size, size, 1, 1)
            norms |= {f"{block}.bn{n}": size for n in (1, 2, 3)}
            inputs = size
        shapes[f"layer{stage}_rn_scratch.weight"] = (features, size, 3, 3)
        for layer in ("1.conv1", "1.conv2", "2.conv1", "2.conv2"):
            biased[f"refinenet{stage}_scratch.resConfUnit{layer}"] = (features, features, 3, 3)
    hidden = max(width // 2, 8)
    biased["output_conv_scratch.0"] = (features // 2, features, 3, 3)
    biased["output_conv_scratch.2"] = (hidden, features // 2, 3, 3)
    biased["output_conv_scratch.4"] = (1, hidden, 1, 1)
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes | {f"{name}.{part}": (size,) for name, size in norms.items() for part in NORM}


def zoo_weights(width, only=""):
    rng = np.random.default_rng(0)
    return {
        name: rng.uniform(0.5 if len(shape) == 1 else -0.3, 1 if len(shape) == 1 else 0.3, shape).astype("f")
        for name, shape in zoo_shapes(width, tiny.NET["blocks"]).items()
        if name.startswith(only)
    }


def write_checkpoint(path, weights):
    import mindspore as ms

    ms.save_checkpoint(
        [{"name": name, "data": ms.Tensor(value)} for name, value in weights.items()], str(path)
    )
    return path


def loaded(file):
    from ranklaunch_worker.recipes.midas.recipe import Midas
    from ranklaunch_worker.train import pretrained

    params = Midas.Params.parse(tiny.NET | {"width": 4, "pretrained": str(file)})
    recipe = Midas(params)
    remarks = pretrained.load(recipe, params)
    return {parameter.name: parameter.asnumpy() for parameter in recipe.net.get_parameters()}, remarks


def test_the_full_net_has_the_zoos_size_names_and_shapes():
    from ranklaunch_worker.recipes.midas.recipe import Midas

    net = Midas(Midas.Params()).net
    sizes = {weight.name: weight.size for weight in net.trainable_params()}
    assert sum(sizes.values()) == 105_362_945
    assert sum(size for name, size in sizes.items() if "backbone" in name) == 86_742_336
    stored = adapted({name: np.zeros(shape, bool) for name, shape in zoo_shapes(64, (3, 4, 23, 3)).items()})
    assert {p.name: p.shape for p in net.get_parameters()} == {name: v.shape for name, v in stored.items()}


def test_groups_are_joined_by_number_and_must_be_complete():
    groups = {f"conv2.convs.{name}.weight": np.array([int(name)]) for name in sorted(map(str, range(32)))}
    assert adapted(groups)["conv2.weight"].tolist() == list(range(32))
    del groups["conv2.convs.7.weight"]
    with pytest.raises(UsageError, match="the groups of conv2 are incomplete"):
        adapted(groups)


def test_a_zoo_checkpoint_loads_whole(tmp_path):
    stored = zoo_weights(4)
    wrapped = {f"{prefix}_net.{name}": value for name, value in stored.items() for prefix in ("", "moment1.")}
    weights, [remark] = loaded(write_checkpoint(tmp_path / "Midas_0-400_56.ckpt", wrapped))
    assert f"{len(weights)} of the net's {len(weights)} tensors" in remark
    halves = [stored[f"backbone_layer3.0.conv2.convs.{group}.weight"] for group in (0, 1)]
    np.testing.assert_array_equal(weights["backbone_layer3.0.conv2.weight"], np.concatenate(halves))
    np.testing.assert_array_equal(weights["output_conv_scratch.4.bias"], stored["output_conv_scratch.4.bias"])


def test_an_encoder_with_torchvisions_names_loads(tmp_path):
    ours = adapted(zoo_weights(4, only="backbone"))
    words = {
        "backbone_conv": "conv1",
        "backbone_bn": "bn1",
        "backbone_": "",
        "moving_variance": "running_var",
    }
    words |= {"down_sample.conv": "downsample.0", "down_sample.bn": "downsample.1"}
    words |= {"gamma": "weight", "beta": "bias", "moving_mean": "running_mean"}
    theirs = {re.sub("|".join(words), lambda word: words[word[0]], name): v for name, v in ours.items()}
    theirs |= {"fc.bias": np.zeros(3, np.float32), "bn1.num_batches_tracked": np.array([5])}
    safetensors.numpy.save_file(theirs, tmp_path / "model.safetensors")
    weights, (_, missing, left_over) = loaded(tmp_path / "model.safetensors")
    np.testing.assert_equal({name: v for name, v in weights.items() if "backbone" in name}, ours)
    assert "backbone" not in missing
    assert left_over.endswith("1 in the file but not in the net: fc.bias")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return job_params(
        "midas_redweb_8p",
        **tiny.tiny_params(folder) | {"reader_threads": None},
        kitti=tiny.write_kitti(folder / "kitti"),
        sintel=tiny.write_sintel(folder / "sintel"),
        pretrained=write_checkpoint(folder / "encoder.ckpt", zoo_weights(2, only="backbone")),
        epochs=None,
        steps=3,
        checkpoint_every=1,
        mode="pynative",
    )


@pytest.fixture(scope="module")
def whole(published, tmp_path_factory):
    return Run(tmp_path_factory.mktemp("whole"), recipe="midas").train(**published)


def validation_of(run):
    return {name: value for (name, _), value in run.metrics.items() if name.startswith("val/")}


def test_the_published_job_trains_and_scores_each_set(whole):
    scores = validation_of(whole)
    assert set(scores) == {
        f"val/{s}/{e}" for s in ("kitti", "sintel", "tum") for e in ("bad_pixels", "abs_rel")
    }
    assert all(0 < value < 100 for value in scores.values())
    assert whole.steps("loss/squares") == whole.steps("loss/edges") == [1, 2, 3]
    assert whole.images["kitti/2011_09_26_drive_0002_sync_0000000005", 3].shape == (36, 3 * 72, 3)
    [missing] = [note for note in whole.notes if "missing from the file" in note]
    assert "backbone" not in missing


def test_the_encoder_learns_at_a_tenth_of_the_rate(whole):
    from ranklaunch_worker.recipes.midas.recipe import Midas

    first = {p.name: p.asnumpy() for p in Midas(Midas.Params.parse(tiny.NET)).net.get_parameters()}
    first |= zoo_weights(2, only="backbone")
    after = model_in(whole.path(1))
    # Adam's first step moves a weight by the rate.
    for name, rate in (("backbone_conv.weight", 1e-5), ("layer1_rn_scratch.weight", 1e-4)):
        assert abs(after[name] - first[name]).max() == pytest.approx(rate, rel=0.01)


def test_a_resumed_run_ends_with_the_same_bytes(published, whole, tmp_path):
    resumed = Run(tmp_path, resume=whole.path(1), recipe="midas").train(**published)
    assert resumed.steps("loss") == [2, 3]
    assert contents(resumed.path(3)) == contents(whole.path(3))


def test_evaluating_needs_no_training_data_and_agrees(published, whole, tmp_path):
    params = published | {"data": None, "evaluate": True, "pretrained": whole.path(3) / "model.ckpt"}
    assert validation_of(Run(tmp_path, recipe="midas").train(**params)) == validation_of(whole)


def test_a_missing_data_set_is_refused_before_training(published, tmp_path):
    run = Run(tmp_path, recipe="midas")
    with pytest.raises(UsageError, match=r"params\.data: .*absent does not exist"):
        run.train(**published | {"data": tmp_path / "absent"})
    assert not run.events


@pytest.mark.slow
def test_the_demonstration_compiles_in_mixed_precision(tmp_path):
    params = job_params("midas_2p", **tiny.NET, steps=2, batch_size=2, amp="O2", loss_scale=8)
    run = Run(tmp_path, recipe="midas").train(**params)
    assert [run.metrics["overflow", step] for step in (1, 2)] == [0, 0]
    assert 0 < run.metrics["val/motorcycle/abs_rel", 2] < 1
    assert run.images["motorcycle/0", 2].shape == (224, 3 * 224, 3)
    assert any("Middlebury" in note for note in run.notes)
