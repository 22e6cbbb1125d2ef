"""The net, its loss, and the recipe in the real trainer."""

import numpy as np
import pytest
from PIL import Image
from tiny_centerface import tiny_params

from ranklaunch_worker.recipes.catalog import recipe_class
from ranklaunch_worker.recipes.centerface.faces import Faces
from ranklaunch_worker.recipes.centerface.params import CenterFaceParams
from ranklaunch_worker.recipes.centerface.samples import Truth
from ranklaunch_worker.recipes.centerface.targets import targets_of
from trainer_run import Run, contents, job_params

NORM = ("gamma", "beta", "moving_mean", "moving_variance")


def build(**params):
    return recipe_class("centerface")(CenterFaceParams.parse(params))


@pytest.fixture(scope="module")
def full_size():
    return build()


def test_the_full_net_has_the_published_size(full_size):
    assert sum(weight.size for weight in full_size.net.trainable_params()) == 1_929_935


def layer(conv, norm):
    return [f"{conv}.weight", *(f"{norm}.{name}" for name in NORM)]


def names_in_entry(number):
    if number == 0:
        return layer("features.0", "features.1")
    units = 1 if number == 1 else 2
    names = [name for n in range(units) for name in layer(f"conv.{n}.features.0", f"conv.{n}.features.1")]
    return names + layer(f"conv.{units}", f"conv.{units + 1}")


def backbone_names():
    """From a detector's names to those in a backbone file."""
    entries = [f"need_fp{stage}.{n}" for stage, count in enumerate((4, 3, 7, 4), 1) for n in range(count)]
    return {
        f"base.{entry}.{name}": f"network.backbone.features.{number}.{name}"
        for number, entry in enumerate(entries)
        for name in names_in_entry(number)
    }


def detector_names():
    neck = ["conv", "conv_last", *(f"up{n}.{part}" for n in (1, 2, 3) for part in ("up", "conv"))]
    heads = ("hm_head.0", "wh_head", "off_head", "kps_head")
    names = [
        *backbone_names(),
        *(name for part in neck for name in layer(f"dla_up.{part}.0", f"dla_up.{part}.1")),
        *(f"{head}.{name}" for head in heads for name in ("weight", "bias")),
    ]
    return {name: f"centerface_network.{name}" for name in names}


@pytest.mark.parametrize(
    ("names", "other", "remarks"),
    [
        (detector_names(), "moment1.centerface_network.wh_head.bias", ["303 of the net's 303"]),
        (
            backbone_names(),
            "network.backbone.features.18.features.0.weight",
            ["255 of the net's 303", "48 missing", "1 in the file but not in the net"],
        ),
    ],
    ids=["detector", "backbone"],
)
def test_the_zoos_files_load_by_name(full_size, tmp_path, names, other, remarks):
    import mindspore as ms

    from ranklaunch_worker.train import pretrained

    net, rng = full_size.net.parameters_dict(), np.random.default_rng(len(names))
    values = {name: rng.random(net[name].shape, np.float32) for name in names}
    stored = [{"name": names[name], "data": ms.Tensor(value)} for name, value in values.items()]
    ms.save_checkpoint([*stored, {"name": other, "data": ms.Tensor([1.0])}], str(tmp_path / "zoo.ckpt"))
    found = pretrained.load(full_size, CenterFaceParams(pretrained=str(tmp_path / "zoo.ckpt")))
    assert len(found) == len(remarks)
    assert all(part in remark for part, remark in zip(remarks, found, strict=True))
    assert all(np.array_equal(net[name].asnumpy(), value) for name, value in values.items())


def test_heat_prior_is_the_first_confidence():
    bias = build(width=0.1, heat_prior=0.02).net.hm_head[0].bias.asnumpy()
    assert 1 / (1 + np.exp(-bias)) == pytest.approx([0.02])


def batch_of(*pictures):
    return [np.stack(maps) for maps in zip(*(targets_of(faces, 64) for faces in pictures), strict=True)]


def loss_and_slope(outputs, targets):
    import mindspore as ms

    from ranklaunch_worker.recipes.centerface.loss import detection_loss

    (logits, *others), targets = ([ms.Tensor(a, ms.float32) for a in maps] for maps in (outputs, targets))
    losses = {name: float(value) for name, value in detection_loss([logits, *others], targets).items()}
    return losses, ms.grad(lambda x: detection_loss([x, *others], targets)["loss"])(logits).asnumpy()


def test_the_loss_agrees_with_numpy():
    rng = np.random.default_rng(0)
    labelled = Faces(np.array([[3.0, 5, 42, 50], [45, 45, 57, 56]]), rng.uniform(-9, 60, (2, 5, 2))).within(
        64
    )
    targets = batch_of(labelled, Faces.without_landmarks(np.array([[9.0, 9, 30, 33]])))
    outputs = [rng.normal(0, 1.5, (2, channels, 16, 16)) for channels in (1, 2, 2, 10)]
    y, size, offset, weight, landmarks, mask = targets
    p = 1 / (1 + np.exp(-outputs[0]))

    def smooth(error):
        return (np.where(abs(error) < 1, error**2 / 2, abs(error) - 0.5) * weight).sum() / (3 + 1e-4)

    parts = {
        "loss/heat": -np.where(y == 1, (1 - p) ** 2 * np.log(p), (1 - y) ** 4 * p**2 * np.log(1 - p)).sum()
        / 3,
        "loss/size": smooth(outputs[1] - size),
        "loss/offset": smooth(outputs[2] - offset),
        "loss/landmarks": abs(outputs[3] - landmarks)[mask == 1].sum() / (mask.sum() + 1e-4),
    }
    total = np.dot(list(parts.values()), [1, 0.1, 1, 0.1])
    assert loss_and_slope(outputs, targets)[0] == pytest.approx({"loss": total, **parts}, rel=1e-5)


@pytest.mark.parametrize("boxes", [[[20, 20, 24, 24]], []], ids=["a face", "none"])
def test_a_sure_mistake_has_a_finite_loss_and_a_gradient(boxes):
    targets = batch_of(Faces.without_landmarks(np.array(boxes, float).reshape(-1, 4)))
    outputs = [np.full((1, 1, 16, 16), -200.0), targets[1], targets[2], targets[4]]
    outputs[0][0, 0, 0, 0] = 200
    losses, slope = loss_and_slope(outputs, targets)
    assert losses["loss"] == pytest.approx(200 + 200 * len(boxes))
    assert [slope[0, 0, 0, 0], slope[0, 0, 5, 5], abs(slope).sum()] == pytest.approx(
        [1, -len(boxes), 1 + len(boxes)]
    )


def test_faces_match_at_the_benchmarks_overlap_unless_told_otherwise():
    # At 64 pixels this picture is halved and lies 16 rows down. The detection covers 0.45 of the face.
    truth = Truth(Image.new("RGB", (128, 64)), np.array([[20.0, 10, 59, 49]]), np.ones((3, 1), bool))
    maps = targets_of(Faces(np.array([[10, 21, 29.5, 29.5]]), np.full((1, 5, 2), 25.0)), 64)
    prediction = [maps.heat * 40 - 30, maps.size, maps.offset, maps.landmarks]
    for params, expected in (({}, 0), ({"iou": 0.4}, 1)):
        recipe = build(width=0.1, validation_size=64, data="unread", **params)
        scores = {name: row[None] for name, row in recipe.score(prediction, [None, truth]).items()}
        assert recipe.summarize(scores)["ap_hard"] == expected

    picture = recipe.picture(prediction, [None, truth])  # enlarged three times
    assert picture[49 * 3, 120].tolist() == [0, 255, 0]
    assert picture[27 * 3 - 1, 120].tolist() == [255, 0, 0]
    assert picture[18 * 3, 50 * 3].tolist() == [0, 255, 255]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    tiny = tiny_params(tmp_path_factory.mktemp("widerface"))
    return job_params("centerface_widerface_8p", **tiny, pretrained=None, steps=3, checkpoint_every=2)


@pytest.fixture(scope="module")
def whole_run(published, tmp_path_factory):
    return Run(tmp_path_factory.mktemp("run"), recipe="centerface").train(**published)


def test_the_published_job_trains_and_validates(whole_run):
    assert whole_run.steps("loss") == [1, 2, 3]
    assert all(whole_run.metrics[f"loss/{part}", 1] > 0 for part in ("heat", "size", "offset", "landmarks"))
    assert all(0 <= whole_run.metrics[f"val/ap_{level}", 3] <= 1 for level in ("easy", "medium", "hard"))
    assert list(whole_run.images) == [("a", 3), ("b", 3), ("c", 3)]


def test_a_resumed_run_ends_with_the_same_bytes(published, whole_run, tmp_path):
    resumed = Run(tmp_path, resume=whole_run.path(2), recipe="centerface").train(**published)
    assert resumed.steps("loss") == [3]
    assert contents(resumed.path(3)) == contents(whole_run.path(3))


def test_the_demonstration_runs_in_mixed_precision(tmp_path):
    small = {"steps": 1, "batch_size": 2, "validation_samples": 2, "mode": "pynative"}
    run = Run(tmp_path, recipe="centerface").train(**job_params("centerface_2p", **small, amp="O2"))
    assert run.metrics["loss/heat", 1] > 0
    assert run.metrics["loss/landmarks", 1] == 0
    assert run.steps("val/ap_hard") == [1]
    assert any("Labeled Faces in the Wild" in note for note in run.notes)
