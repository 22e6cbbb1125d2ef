"""The net and its weights' names, against a ResNet-50 in NumPy that takes weights as PyTorch names them."""

import numpy as np
import pytest
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view

from ranklaunch_worker.recipes.resnet50.params import ResNet50Params
from ranklaunch_worker.session import UsageError

WIDTH = 2
BLOCKS = [(stage, block) for stage, count in enumerate((3, 4, 6, 3)) for block in range(count)]
ZOO_NORM = ("gamma", "beta", "moving_mean", "moving_variance")
TORCH_NORM = ("weight", "bias", "running_mean", "running_var")


def layers():
    """Each convolution's shape, and its name and its BatchNorm's in the zoo, timm and transformers."""

    def row(shape, zoo, timm, transformers):
        both = (f"{transformers}.convolution", f"{transformers}.normalization")
        return shape, {"zoo": zoo, "timm": timm, "transformers": both}

    yield row((WIDTH, 3, 7, 7), ("conv1", "bn1"), ("conv1", "bn1"), "resnet.embedder.embedder")
    inputs = WIDTH
    for stage, block in BLOCKS:
        inner, ours = WIDTH << stage, f"layer{stage + 1}.{block}"
        theirs = f"resnet.encoder.stages.{stage}.layers.{block}"
        for at, shape in enumerate([(inner, inputs, 1, 1), (inner, inner, 3, 3), (4 * inner, inner, 1, 1)]):
            names = (f"{ours}.conv{at + 1}", f"{ours}.bn{at + 1}")
            yield row(shape, names, names, f"{theirs}.layer.{at}")
        if block == 0:
            zoo, timm = (
                (f"{ours}.{name}.0", f"{ours}.{name}.1") for name in ("down_sample_layer", "downsample")
            )
            yield row((4 * inner, inputs, 1, 1), zoo, timm, f"{theirs}.shortcut")
        inputs = 4 * inner


def weights_of(library, classes=10):
    """The same numbers for each library. Variances are small, so that the epsilon matters."""
    rng, weights = np.random.default_rng(0), {}
    for shape, names in layers():
        conv, norm = names[library]
        weights[f"{conv}.weight"] = rng.normal(0, 0.03 / np.sqrt(np.prod(shape[1:])), shape)
        ranges = ((0.5, 1.2), (0, 0.3), (-0.01, 0.01), (5e-4, 2e-3))
        for leaf, limits in zip(ZOO_NORM if library == "zoo" else TORCH_NORM, ranges, strict=True):
            weights[f"{norm}.{leaf}"] = rng.uniform(*limits, shape[0])
        if library != "zoo":
            weights[f"{norm}.num_batches_tracked"] = np.array(7)
    head = {"zoo": "end_point", "timm": "fc", "transformers": "classifier.1"}[library]
    weights[f"{head}.weight"] = rng.normal(0, 0.1, (classes, 32 * WIDTH))
    weights[f"{head}.bias"] = rng.normal(0, 0.1, classes)
    return {name: value.astype(np.float32) if value.ndim else value for name, value in weights.items()}


def numpy_logits(weights, x, convention):
    def windows(x, kernel, stride, border):
        if convention == "torch":
            edges = [(kernel // 2, kernel // 2)] * 2
        else:
            totals = [max(0, (-(-side // stride) - 1) * stride + kernel - side) for side in x.shape[2:]]
            edges = [(total // 2, total - total // 2) for total in totals]
        padded = np.pad(x, [(0, 0), (0, 0), *edges], constant_values=border)
        return sliding_window_view(padded, (kernel, kernel), (2, 3))[:, :, ::stride, ::stride]

    def layer(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = np.einsum("nchwij,ocij->nohw", windows(x, kernel.shape[-1], stride, 0), kernel)
        gamma, beta, mean, variance = (weights[f"{norm}.{leaf}"][:, None, None] for leaf in TORCH_NORM)
        return (x - mean) / np.sqrt(variance + (1e-5 if convention == "torch" else 1e-4)) * gamma + beta

    x = windows(layer(x.astype(np.float64), "conv1", "bn1", 2).clip(0), 3, 2, -np.inf).max(axis=(4, 5))
    for stage, block in BLOCKS:
        name, stride = f"layer{stage + 1}.{block}", 2 if stage and not block else 1
        y = layer(x, f"{name}.conv1", f"{name}.bn1").clip(0)
        y = layer(y, f"{name}.conv2", f"{name}.bn2", stride).clip(0)
        if block == 0:
            x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = (x + layer(y, f"{name}.conv3", f"{name}.bn3")).clip(0)
    return x.mean(axis=(2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]


def recipe_with(**params):
    from ranklaunch_worker.recipes.resnet50.recipe import ResNet50

    return ResNet50(ResNet50Params(**{"width": WIDTH, **params}))


def file_of(library, folder, prefix="", classes=10):
    import mindspore as ms

    weights = {prefix + name: value for name, value in weights_of(library, classes).items()}
    if library != "zoo":
        safetensors.numpy.save_file(weights, folder / "model.safetensors")
        return folder / "model.safetensors"
    weights |= {f"moments.{name}": np.zeros_like(value) for name, value in weights.items()}
    ms.save_checkpoint(
        [{"name": n, "data": ms.Tensor(v)} for n, v in weights.items()], str(folder / "zoo.ckpt")
    )
    return folder / "zoo.ckpt"


def loaded(file, **params):
    from ranklaunch_worker.train import pretrained

    recipe = recipe_with(pretrained=str(file), **params)
    return recipe, pretrained.load(recipe, recipe.params)


@pytest.mark.parametrize(("classes", "count"), [(None, 23_528_522), (1000, 25_557_032), (1001, 25_559_081)])
def test_the_full_net_has_the_zoos_size(classes, count):
    net = recipe_with(width=ResNet50Params().width, classes=classes).net
    assert sum(weight.size for weight in net.trainable_params()) == count


@pytest.mark.parametrize(
    ("library", "prefix", "convention", "tensors"),
    [
        ("zoo", "", "zoo", 267),
        ("timm", "", "torch", 268),
        ("timm", "module.", "torch", 268),
        ("transformers", "", "torch", 268),
    ],
)
def test_a_file_loads_whole_and_gives_its_own_logits(tmp_path, library, prefix, convention, tensors):
    import mindspore as ms

    file = file_of(library, tmp_path, prefix)
    recipe, remarks = loaded(file, convention=convention)
    assert remarks == [f"pretrained: {tensors} of the net's {tensors} tensors come from {file}"]
    images = np.random.default_rng(1).standard_normal((2, 3, 64, 64), dtype=np.float32)
    expected = numpy_logits(weights_of("timm"), images, convention)
    assert np.abs(expected[0] - expected[1]).max() > 1e-2  # or the early layers would go unchecked
    assert recipe.net.set_train(False)(ms.Tensor(images)).asnumpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("library", "convention", "remedy"),
    [("timm", "zoo", "torch"), ("transformers", "zoo", "torch"), ("zoo", "torch", "zoo")],
)
def test_weights_of_the_other_convention_are_refused(tmp_path, library, convention, remedy):
    with pytest.raises(UsageError, match=f"Set params.convention to {remedy}"):
        loaded(file_of(library, tmp_path), convention=convention)


def test_another_number_of_classes_needs_the_head_skipped(tmp_path):
    file = file_of("transformers", tmp_path, classes=1000)
    with pytest.raises(UsageError, match=r"pretrained_skip to \[end_point\]"):
        loaded(file, convention="torch")
    _, remarks = loaded(file, convention="torch", pretrained_skip=("end_point",))
    assert remarks == [f"pretrained: 266 of the net's 268 tensors come from {file}"]


@pytest.mark.parametrize(
    ("layer", "kind", "deviation", "bound"),
    [
        ("conv", "he_normal", np.sqrt(2 / (256 * 9)), None),
        ("conv", "xavier_uniform", np.sqrt(2 / (320 * 9)), np.sqrt(6 / (320 * 9))),
        ("conv", "truncated_normal", 1 / 24, 2 / 24 / 0.8796),
        ("dense", "normal", 0.01, None),
        ("dense", "truncated_normal", 0.008796, 0.02),
        ("dense", "he_uniform", 1 / 32 / np.sqrt(3), 1 / 32),
    ],
)
def test_initialisers_have_the_zoos_spread(layer, kind, deviation, bound):
    from ranklaunch_worker.recipes.resnet50.net import Layers

    make = Layers(ResNet50Params.parse({f"{layer}_init": kind}), np.random.default_rng(0))
    weight = (make.conv(64, 256, 3) if layer == "conv" else make.dense(1024, 100)).weight.asnumpy()
    assert weight.std() == pytest.approx(deviation, rel=0.01)
    if bound:
        assert np.abs(weight).max() == pytest.approx(bound, rel=0.001)
    else:
        assert np.abs(weight).max() > 3.5 * deviation


@pytest.mark.parametrize("is_on", [True, False])
def test_only_each_blocks_last_gamma_may_start_at_zero(is_on):
    weights = recipe_with(zero_init_residual=is_on).net.trainable_params()
    zeros = [each.name for each in weights if each.name.endswith("gamma") and not each.asnumpy().any()]
    assert zeros == [f"layer{stage + 1}.{block}.bn3.gamma" for stage, block in BLOCKS if is_on]


def test_label_smoothing_spreads_over_the_wrong_classes():
    import mindspore as ms

    recipe = recipe_with(label_smoothing=0.18)
    recipe.net = ms.nn.Identity()
    chances = np.arange(1, 11, dtype=np.float32) / 55
    loss = recipe.loss(ms.Tensor([1], ms.int32), ms.Tensor(np.log(chances)[None]))
    assert float(loss) == pytest.approx(-np.log(chances) @ [0.02, 0.82, *[0.02] * 8], rel=1e-5)
    scores = [recipe.score(chances, [label]) for label in (9, 5, 4)]
    assert [(score["top1"], score["top5"]) for score in scores] == [(1, 1), (0, 1), (0, 0)]
