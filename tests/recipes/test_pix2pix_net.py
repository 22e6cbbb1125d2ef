"""Pix2Pix's nets and losses against NumPy, with the weights under the zoo's names."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from ranklaunch_worker.recipes.pix2pix.params import Pix2PixParams


def build(**params):
    from ranklaunch_worker.recipes.pix2pix.recipe import Pix2Pix

    recipe = Pix2Pix(Pix2PixParams.parse(params))
    recipe.net.set_train(True)
    return recipe


class Reference:
    """Both nets for one sample, in the zoo's nested form. Weights are drawn when first used."""

    def __init__(self, width, depth, pad_mode):
        self.width, self.depth, self.pad_mode = width, depth, pad_mode
        self.rng, self.weights = np.random.default_rng(0), {}

    def weight(self, name, *shape):
        if name not in self.weights:
            self.weights[name] = self.rng.normal(0, 0.2, shape).astype(np.float32)
        return self.weights[name].astype(np.float64)

    def conv(self, name, x, outputs, stride=2, pad_mode="constant"):
        windows = sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1)), pad_mode), (4, 4), (1, 2))
        weight = self.weight(f"{name}.weight", outputs, len(x), 4, 4)
        return np.einsum("chwij,ocij->ohw", windows[:, ::stride, ::stride], weight)

    def up(self, name, x, outputs):
        weight, side = self.weight(f"{name}.weight", len(x), outputs, 4, 4), 2 * x.shape[1]
        y = np.zeros((outputs, side + 2, side + 2))
        for i, j in np.ndindex(4, 4):
            y[:, i : i + side : 2, j : j + side : 2] += np.einsum("chw,co->ohw", x.clip(0), weight[..., i, j])
        return y[:, 1:-1, 1:-1]

    def norm(self, name, x):
        self.weights[f"{name}.moving_mean"] = np.zeros(len(x), np.float32)
        self.weights[f"{name}.moving_variance"] = np.ones(len(x), np.float32)
        gamma, beta = (self.weight(f"{name}.{part}", len(x))[:, None, None] for part in ("gamma", "beta"))
        return (x - x.mean((1, 2), keepdims=True)) / np.sqrt(
            x.var((1, 2), keepdims=True) + 1e-5
        ) * gamma + beta

    def level(self, name, x, number, masks):
        y = self.conv(f"{name}.1", leaky(x), self.width * min(2**number, 8))
        if number == self.depth - 1:
            y = self.norm(f"{name}.4", self.up(f"{name}.3", y, len(x)))
        else:
            y = self.level(f"{name}.3.model", self.norm(f"{name}.2", y), number + 1, masks)
            y = self.norm(f"{name}.6", self.up(f"{name}.5", y, len(x)))
            if number >= 4 and masks:
                y = y * masks[self.depth - 2 - number]
        return np.concatenate([y, x])

    def generator(self, source, masks=()):
        name = "loss_netG.netG.model.model"
        inner = self.level(f"{name}.1.model", self.conv(f"{name}.0", source, self.width), 1, masks)
        return np.tanh(self.up(f"{name}.3", inner, 3))

    def discriminator(self, source, image):
        name, shift = "loss_netG.netD.features", int(self.pad_mode != "constant")  # the padding is an entry
        x = leaky(self.conv(f"{name}.0", np.concatenate([source, image]), self.width))
        for entry, stride in ((2, 2), (3, 2), (4, 1)):
            x = self.conv(f"{name}.{entry}.features.{shift}", x, 2 * len(x), stride, self.pad_mode)
            x = leaky(self.norm(f"{name}.{entry}.features.{shift + 1}", x))
        return self.conv(f"{name}.5", x, 1, stride=1)

    def load_into(self, recipe, file):
        """Returns the remarks."""
        import mindspore as ms

        from ranklaunch_worker.train import pretrained

        ms.save_checkpoint([{"name": n, "data": ms.Tensor(w)} for n, w in self.weights.items()], str(file))
        return pretrained.load(recipe, Pix2PixParams(pretrained=str(file)))


def leaky(x):
    return np.maximum(x, 0.2 * x)


def batch_of(*samples):
    import mindspore as ms

    return [ms.Tensor(np.stack(column), ms.float32) for column in zip(*samples, strict=True)]


def test_the_nets_have_the_published_size():
    net = build(init="constant").net
    counts = [
        sum(weight.size for weight in each.trainable_params()) for each in (net.generator, net.discriminator)
    ]
    assert counts == [54_413_952, 2_768_640]


@pytest.mark.parametrize(
    ("pad_mode", "depth", "dropout"), [("zeros", 8, True), ("reflect", 5, False), ("symmetric", 5, False)]
)
def test_a_zoo_checkpoint_loads_whole_and_gives_numpys_losses(tmp_path, pad_mode, depth, dropout):
    rng, side = np.random.default_rng(1), 2**depth
    source, target = rng.uniform(-1, 1, (2, 3, side, side))
    masks = [2.0 * rng.integers(2, size=(16, n, n)) for n in (4, 8, 16) if dropout]
    reference = Reference(2, depth, pad_mode.replace("zeros", "constant"))
    output = reference.generator(source, masks)
    real, fake = (reference.discriminator(source, image) for image in (target, output))
    recipe = build(width=2, depth=depth, image_size=side, pad_mode=pad_mode)
    [remark] = reference.load_into(recipe, tmp_path / "zoo.ckpt")
    assert f"{len(reference.weights)} of the net's {len(reference.weights)} tensors" in remark

    batch = batch_of([source, target, *masks])
    np.testing.assert_allclose(recipe.net.generator(batch[0], *batch[2:]).asnumpy()[0], output, atol=1e-4)
    assert fake.shape == (1, side // 8 - 2, side // 8 - 2)
    np.testing.assert_allclose(recipe.net.discriminator(*batch[:2]).asnumpy()[0], real, atol=1e-4)
    says_real, says_fake = 1 / (1 + np.exp(-real)), 1 / (1 + np.exp(-fake))
    gan, l1 = -np.log(says_fake).mean(), np.abs(output - target).mean()
    expected = {
        "loss/discriminator": -(np.log(says_real).mean() + np.log(1 - says_fake).mean()) / 2,
        **{"loss": gan + 100 * l1, "loss/gan": gan, "loss/l1": l1},
    }
    found = {name: float(value) for goal in recipe.goals() for name, value in goal.loss(*batch).items()}
    assert list(found) == list(expected) and found == pytest.approx(expected, rel=1e-4)


def test_a_generator_alone_loads_and_the_discriminator_starts_anew(tmp_path):
    reference = Reference(2, 5, "constant")
    reference.generator(np.zeros((3, 32, 32)))
    reference.weights = {name.removeprefix("loss_netG.netG."): w for name, w in reference.weights.items()}
    _, missing = reference.load_into(build(width=2, depth=5), tmp_path / "Generator_200.ckpt")
    assert "missing" in missing and "discriminator.head.weight" in missing and "generator" not in missing


def test_instance_norm_treats_each_sample_of_a_batch_alone(tmp_path):
    sources = np.random.default_rng(1).uniform(-1, 1, (2, 3, 32, 32))
    reference = Reference(2, 5, "constant")
    expected = [reference.generator(source) for source in sources]
    recipe = build(width=2, depth=5, norm="instance")
    reference.load_into(recipe, tmp_path / "zoo.ckpt")
    found = recipe.net.generator(*batch_of(*sources[:, None]))
    np.testing.assert_allclose(found.asnumpy(), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("params", "mean", "deviation"),
    [
        ({}, 0, 0.02),
        ({"init_gain": 0.1}, 0, 0.1),
        ({"init": "xavier"}, 0, 0.02 * np.sqrt(2 / (16 * (32 + 64)))),
        ({"init": "constant"}, 0.001, 0),
    ],
)
def test_first_weights(params, mean, deviation):
    net = build(width=8, depth=5, **params).net
    for conv in (net.generator.down[3].conv, net.discriminator.stages[3].conv):
        weight = conv.weight.asnumpy().astype(np.float64)
        assert weight.mean() == pytest.approx(mean, abs=deviation / 30 + 1e-9)
        assert weight.std() == pytest.approx(deviation, rel=0.02, abs=1e-9)
