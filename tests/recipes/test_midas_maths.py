"""The net, the loss and the metric against calculations of their own in NumPy."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from ranklaunch_worker.recipes.midas import metric
from ranklaunch_worker.recipes.midas.samples import Scene
from ranklaunch_worker.session import UsageError


def reference_loss(predictions, targets, masks):
    residuals = []
    for p, y, m in zip(predictions.astype(float), targets, masks > 0, strict=True):
        scale, shift = np.polyfit(p[m], y[m], 1) if m.any() and np.ptp(p[m]) else (0, 0)
        residuals.append(np.where(m, scale * p + shift - y, np.nan))
    r = np.array(residuals)
    edges = 0
    for k in (1, 2, 4, 8):
        thinned = r[:, ::k, ::k]
        edges += (
            sum(np.nansum(abs(np.diff(thinned, axis=axis))) for axis in (1, 2)) / np.isfinite(thinned).sum()
        )
    return np.nanmean(r**2) / 2, edges / 2


@pytest.mark.parametrize("mode", ["pynative", "graph"])
def test_the_convolution_for_ascend_gives_the_grouped_ones_values_and_gradients(mode):
    import mindspore as ms

    from ranklaunch_worker.recipes.midas.net import SplitConv

    rng = np.random.default_rng(0)
    x, weight = (ms.Tensor(rng.normal(size=shape), ms.float32) for shape in ((2, 8, 7, 7), (8, 2, 3, 3)))

    def results(kind):
        conv = kind(8, 8, 3, 2, "pad", 1, group=4, weight_init=weight)

        def loss(x):
            return (conv(x) ** 2).sum()

        both = ms.value_and_grad(loss, 0, conv.trainable_params())
        value, (of_x, [of_weight]) = (ms.jit(both) if mode == "graph" else both)(x)
        return [one.asnumpy() for one in (value, of_x, of_weight)]

    for ours, theirs in zip(results(SplitConv), results(ms.nn.Conv2d), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-3)


def loss_and_gradient(prediction, target, mask):
    import mindspore as ms

    from ranklaunch_worker.recipes.midas.loss import invariant_loss

    def parts(values):
        return tuple(invariant_loss(values, ms.Tensor(target), ms.Tensor(mask)).values())

    losses, gradient = ms.value_and_grad(parts, has_aux=True)(ms.Tensor(prediction))
    return [float(loss) for loss in losses], gradient.asnumpy()


@pytest.fixture
def batch():
    prediction, target, mask = np.random.default_rng(0).random((3, 3, 16, 24), np.float32)
    return prediction, 20 * (target + prediction), (mask < 0.8).astype(np.float32)


def test_the_loss_and_its_gradient_agree_with_numpy(batch):
    prediction, target, mask = batch
    (total, *parts), gradient = loss_and_gradient(*batch)
    assert parts == pytest.approx(reference_loss(*batch), rel=1e-5)
    assert total == pytest.approx(sum(parts))
    step = 1e-7 * np.random.default_rng(1).standard_normal(prediction.shape)
    above, below = (sum(reference_loss(prediction + sign * step, target, mask)) for sign in (1, -1))
    assert (gradient * step).sum() == pytest.approx((above - below) / 2, rel=1e-3)


def test_the_loss_ignores_scale_and_even_a_large_shift(batch):
    prediction, target, mask = batch
    moved, _ = loss_and_gradient(1000 - 3 * prediction, target, mask)
    assert moved[1:] == pytest.approx(reference_loss(*batch), rel=1e-4)


def test_a_dead_output_and_an_empty_mask_cost_no_nan(batch):
    prediction, _, mask = batch
    prediction[0], mask[1] = 0, 0
    losses, gradient = loss_and_gradient(*batch)
    assert losses[1:] == pytest.approx(reference_loss(*batch), rel=1e-5)
    assert np.isfinite(gradient).all()
    assert [bool(image.any()) for image in gradient] == [False, False, True]
    mask[:] = 0
    assert loss_and_gradient(*batch)[0] == [0, 0, 0]


def small_net(seed, width=2):
    from ranklaunch_worker.recipes.midas.net import MidasNet

    return MidasNet(width, (2, 1, 1, 1), np.random.default_rng(seed))


@pytest.mark.parametrize("seed", range(5))
def test_the_last_relu_starts_alive_everywhere(seed):
    import mindspore as ms

    photos = np.random.default_rng(seed).standard_normal((2, 3, 32, 32), np.float32)
    output = small_net(seed).set_train()(ms.Tensor(photos)).asnumpy()
    assert output.min() > 0
    assert (output.std(axis=(1, 2)) > 1e-3).all()


def reference_net(w, x):
    """For one photo, in evaluation mode."""

    def relu(x):
        return np.maximum(x, 0)

    def windows(x, size, stride):
        return np.lib.stride_tricks.sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride]

    def conv(name, x, stride=1):
        kernel = w[f"{name}.weight"]
        size, groups = kernel.shape[2], len(x) // kernel.shape[1]
        seen = windows(np.pad(x, ((0,), (size // 2,), (size // 2,))), size, stride)
        pairs = zip(np.split(seen, groups), np.split(kernel, groups), strict=True)
        y = np.concatenate([np.einsum("chwij,ocij->ohw", *pair) for pair in pairs])
        return y + w.get(f"{name}.bias", np.zeros(1))[:, None, None]

    def norm(name, x):
        mean, variance, gamma, beta = (
            w[f"{name}.{part}"][:, None, None] for part in ("moving_mean", "moving_variance", "gamma", "beta")
        )
        return (x - mean) / np.sqrt(variance + 1e-5) * gamma + beta

    def block(name, x, stride):
        y = relu(norm(f"{name}.bn1", conv(f"{name}.conv1", x)))
        y = relu(norm(f"{name}.bn2", conv(f"{name}.conv2", y, stride)))
        if name.endswith(".0"):
            x = norm(f"{name}.down_sample.bn", conv(f"{name}.down_sample.conv", x, stride))
        return relu(x + norm(f"{name}.bn3", conv(f"{name}.conv3", y)))

    def unit(name, x):
        return x + conv(f"{name}.conv2", relu(conv(f"{name}.conv1", relu(x))))

    def up(x):
        return ndimage.zoom(x, (1, 2, 2), order=1, mode="nearest", grid_mode=True)

    x = relu(norm("backbone_bn", conv("backbone_conv", x, 2)))
    x = windows(np.pad(x, ((0, 0), (0, 1), (0, 1))), 3, 2).max(axis=(3, 4))
    stages = {1: block("backbone_layer1.1", block("backbone_layer1.0", x, 1), 1)}
    for n in (2, 3, 4):
        stages[n] = block(f"backbone_layer{n}.0", stages[n - 1], 2)
    for n in (4, 3, 2, 1):
        skip = conv(f"layer{n}_rn_scratch", stages[n])
        x = skip if n == 4 else x + unit(f"refinenet{n}_scratch.resConfUnit1", skip)
        x = up(unit(f"refinenet{n}_scratch.resConfUnit2", x))
    x = relu(conv("output_conv_scratch.2", up(conv("output_conv_scratch.0", x))))
    return relu(conv("output_conv_scratch.4", x))[0]


def test_the_net_agrees_with_numpy():
    import mindspore as ms

    net, rng = small_net(0, width=4), np.random.default_rng(1)
    for parameter in net.get_parameters():
        if parameter.ndim == 1:  # or zeros and ones would hide mistakes
            parameter.set_data(ms.Tensor(rng.uniform(0.2, 0.6, parameter.shape), ms.float32))
    weights = {parameter.name: parameter.asnumpy() for parameter in net.get_parameters()}
    photo = rng.standard_normal((3, 32, 64), np.float32)
    expected = reference_net(weights, photo)
    assert expected.std() > 0.01
    np.testing.assert_allclose(net(ms.Tensor(photo[None])).asnumpy()[0], expected, atol=1e-4)


def scene_of(depth, cap=10):
    depth = np.array(depth, np.float32)
    return Scene(Image.new("RGB", depth.shape[::-1], "red"), depth, cap)


def test_errors_of_a_case_worked_by_hand():
    # Inverse depths 1/2, 1/4 | 1/5, 1/5 are fitted with 3/8 | 1/5. The last two pixels are not scored.
    found = metric.errors(np.array([[7, 7, 3, 3, 99, 0]]), scene_of([[2, 4, 5, 5, 0, 10]]))
    assert found == pytest.approx({"scored": 1, "bad_pixels": 50, "abs_rel": (1 / 3 + 1 / 3) / 4})


def test_a_fit_below_the_cap_is_clamped():
    # The line through (0, 1/8), (1, 1/8), (2, 1) is -1/48, 5/12, 41/48.
    depth = metric.aligned_depth(np.array([[0, 1, 2]]), scene_of([[8, 8, 1]]))
    assert depth[0] == pytest.approx([10, 12 / 5, 48 / 41])


def test_a_prediction_is_enlarged_to_the_truths_size():
    small = np.random.default_rng(0).uniform(0.2, 1, (4, 6))
    scene = scene_of(1 / ndimage.zoom(small, 3, order=1, mode="nearest", grid_mode=True))
    assert metric.errors(5 * small + 2, scene) == pytest.approx(
        {"scored": 1, "bad_pixels": 0, "abs_rel": 0}, abs=1e-6
    )


@pytest.mark.parametrize("value", [0, 3, np.nan])
def test_a_useless_prediction_is_all_bad(value):
    assert metric.errors(np.full((1, 2), value), scene_of([[2, 2.1]]))["bad_pixels"] == 100


def test_the_mean_is_over_frames_with_known_depth():
    prediction = np.array([[7, 7, 3, 3]])
    scenes = [scene_of([depth]) for depth in ([2, 4, 5, 5], [0, 0, 11, np.inf], [2, 0, 0, 5])]
    rows = [metric.errors(prediction, scene) for scene in scenes]
    scores = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    assert metric.mean_errors(scores) == pytest.approx({"bad_pixels": 25, "abs_rel": 1 / 12})
    with pytest.raises(UsageError, match="no frame of a validation set has a depth"):
        metric.mean_errors({name: values[1:2] for name, values in scores.items()})


def test_the_picture_is_photo_prediction_and_truth():
    picture = metric.comparison(np.array([[9, 1], [9, 1]]), scene_of([[2, 4], [0, 4]]))
    photo, predicted, true = np.split(picture.astype(int), 3, axis=1)
    assert (photo == (255, 0, 0)).all()
    np.testing.assert_allclose(predicted[:, :, 0], [[255, 0], [255, 0]], atol=1)
    assert true.tolist() == [[[255] * 3, [0] * 3], [[0, 0, 96], [0] * 3]]
    assert metric.comparison(np.ones((1, 5)), scene_of(np.zeros((1, 5)))).shape == (3, 5, 3)
