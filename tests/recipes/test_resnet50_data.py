import shutil

import numpy as np
import pytest
from PIL import Image
from tiny_resnet50 import CLASSES, write_cifar10, write_imagenet

from ranklaunch_worker.recipes import uci_digits
from ranklaunch_worker.recipes.catalog import check_params
from ranklaunch_worker.recipes.resnet50 import cifar10, imagenet
from ranklaunch_worker.recipes.resnet50.data import EnlargedDigits, Synthetic
from ranklaunch_worker.recipes.resnet50.params import ResNet50Params
from ranklaunch_worker.session import UsageError

IMAGENET_NORM = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CIFAR_NORM = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)


@pytest.fixture
def root(tmp_path):
    return write_imagenet(tmp_path)


def split(root, name, augment=True):
    return imagenet.ImageFolder(root / name, imagenet.class_names(root), 32, augment)


def pixels_of(planes, mean, deviation):
    return np.rint((planes.transpose(1, 2, 0) * deviation + mean) * 255)


def rngs(count):
    return map(np.random.default_rng, range(count))


def test_every_image_comes_once_with_its_folders_label_and_the_classes_take_turns(root):
    (root / "train" / CLASSES[0] / f"{CLASSES[0]}_3.JPEG").unlink()
    data = split(root, "train")
    assert sorted(map(data.path, range(len(data)))) == sorted(root.glob("train/*/*"))
    samples = [data.sample(index, None) for index in range(len(data))]
    assert [label for label, _ in samples] == [0, 1, 2] * 5 + [1, 2]
    assert all(image.mean(axis=(1, 2)).argmax() == label for label, image in samples)


def test_a_class_that_val_lacks_moves_no_label(root):
    shutil.rmtree(root / "val" / CLASSES[0])
    data = split(root, "val")
    assert [data.sample(index, None)[0] for index in range(len(data))] == [1, 2, 1, 2]


def test_stray_files_are_ignored_and_odd_images_are_read(root):
    folder = root / "val" / CLASSES[0]
    (root / "train" / ".ipynb_checkpoints").mkdir()
    for stray in (root / "train" / "labels.txt", folder / ".DS_Store", folder / "._a.JPEG", folder / "a.xml"):
        stray.write_text("not an image")
    Image.new("L", (1, 300)).save(folder / "grey.jpg")
    Image.new("CMYK", (50, 40)).save(folder / "café.JpEg")
    Image.new("RGBA", (50, 40)).save(folder / "really a png.JPEG", "PNG")
    data = split(root, "val")
    assert len(data) == 9
    for rng in (None, np.random.default_rng(0)):
        images = [data.sample(index, rng)[1] for index in range(9)]
        assert {(image.shape, image.dtype.name) for image in images} == {((3, 32, 32), "float32")}


def test_what_is_no_image_in_a_classs_folder_is_counted(root, capsys):
    folder = root / "val" / CLASSES[0]
    (folder / ".DS_Store").touch()
    whole = len(split(root, "val"))
    assert not capsys.readouterr().err
    (folder / "more").mkdir()
    for file in (folder / "a.tif", folder / "more/b.jpg", root / "val/unsorted.jpg"):
        Image.new("RGB", (8, 8)).save(file)
    assert len(split(root, "val")) == whole
    assert f"in a class's folder (3, such as {CLASSES[0]}/a.tif)" in capsys.readouterr().err


@pytest.mark.parametrize("turned", [False, True])
def test_validation_sees_the_middle_224_of_256(turned):
    pixels = np.random.default_rng(0).integers(0, 256, (512, 768, 3), np.uint8)
    scaled = np.asarray(Image.fromarray(pixels).resize((384, 256), Image.Resampling.BILINEAR))
    expected = scaled[16:240, 80:304]
    if turned:
        pixels, expected = pixels.swapaxes(0, 1), expected.swapaxes(0, 1)
    found = pixels_of(imagenet.as_input(Image.fromarray(pixels), 224, None), *IMAGENET_NORM)
    assert np.abs(found - expected).max() <= turned  # Pillow rounds between its two passes


def test_training_crops_span_the_zoos_areas_and_ratios():
    left, top, right, bottom = np.array([imagenet.random_box(500, 400, rng) for rng in rngs(2000)]).T
    areas, ratios = (right - left) * (bottom - top) / (500 * 400), (right - left) / (bottom - top)
    assert (left.min(), top.min(), right.max(), bottom.max()) == (0, 0, 500, 400)
    assert (areas.min(), ratios.min(), ratios.max()) == pytest.approx((0.08, 0.75, 1.333), abs=0.01)
    assert areas.max() > 0.95


def test_a_strip_that_no_crop_fits_gives_its_middle():
    assert imagenet.random_box(3000, 30, np.random.default_rng(0)) == (1480, 0, 1520, 30)


def test_half_of_the_training_images_are_mirrored():
    ramp = Image.linear_gradient("L").rotate(90).convert("RGB")
    rows = [imagenet.as_input(ramp, 32, rng)[0, 0] for rng in rngs(400)]
    assert np.mean([row[0] < row[-1] for row in rows]) == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("kind", ["imagenet", "cifar10", "digits"])
def test_augmentation_follows_the_samples_generator_and_can_be_turned_off(root, kind):
    make = {
        "imagenet": lambda augment: split(root, "train", augment),
        "cifar10": lambda augment: cifar10.Cifar10(write_cifar10(root), cifar10.TRAINING, 40, augment),
        "digits": lambda augment: EnlargedDigits(uci_digits.load()[0], 40, augment),
    }[kind]
    data = make(True)
    first, again, other = (data.sample(0, np.random.default_rng(seed))[1] for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert np.array_equal(make(False).sample(0, np.random.default_rng(0))[1], data.sample(0, None)[1])


def flatten_val(root):
    for folder in list((root / "val").iterdir()):
        for file in list(folder.iterdir()):
            file.rename(root / "val" / file.name)
        folder.rmdir()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda root: shutil.rmtree(root / "train"), "train does not exist"),
        (lambda root: shutil.rmtree(root / "val"), "val does not exist"),
        (lambda root: [shutil.rmtree(root / "val"), (root / "val").touch()], "val cannot be listed"),
        (lambda root: [shutil.rmtree(root / "train" / name) for name in CLASSES[1:]], "holds one class"),
        (lambda root: (root / "train" / "empty").mkdir(), "empty holds no images"),
        (lambda root: (root / "val" / "other").mkdir(), "other is a class that train/ does not have"),
        (flatten_val, "val holds no folders"),
    ],
)
def test_a_wrong_imagenet_layout_is_refused(root, damage, words):
    damage(root)
    with pytest.raises(UsageError, match=rf"params.data: {root}.*{words}.*train/CLASS/\*.JPEG"):
        split(root, "train"), split(root, "val")


def test_a_broken_image_is_named(root):
    data = split(root, "train")
    data.path(4).write_bytes(data.path(4).read_bytes()[:-200])
    with pytest.raises(UsageError, match=f"{data.path(4)} cannot be read"):
        data.sample(4, None)


def test_a_cifar_record_is_a_label_and_three_planes(tmp_path):
    folder = write_cifar10(tmp_path / "cifar-10-batches-bin")
    record = (folder / "data_batch_2.bin").read_bytes()[3073 : 2 * 3073]
    expected = [[[record[1 + 1024 * c + 32 * y + x] for c in range(3)] for x in range(32)] for y in range(32)]
    data = cifar10.Cifar10(tmp_path, cifar10.TRAINING, 32, augment=True)
    label, image = data.sample(5, None)
    assert (len(data), label, label.dtype) == (20, record[0], np.int32)
    assert np.array_equal(pixels_of(image, *CIFAR_NORM), expected)


def test_cifar_images_move_by_up_to_four_pixels_and_are_mirrored(tmp_path):
    record = np.zeros(3073, np.uint8)
    record[1 + 32 * 10 + 8] = 255
    record.tofile(tmp_path / "test_batch.bin")
    data = cifar10.Cifar10(tmp_path, cifar10.HELD_OUT, 32, augment=True)
    rows, columns = np.divmod([data.sample(0, rng)[1][0].argmax() for rng in rngs(300)], 32)
    assert set(rows) == set(range(6, 15))
    assert set(columns) == {*range(4, 13), *range(19, 28)}


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "does not exist"), (b"", "0 bytes"), (bytes(4000), "4,000 bytes"), (b"\x0a" * 3073, "label 10")],
    ids=["missing", "empty", "cut", "label"],
)
def test_a_wrong_cifar_file_is_refused(tmp_path, content, words):
    file = write_cifar10(tmp_path) / "data_batch_3.bin"
    file.unlink()
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(UsageError, match=f"{file}.*{words}.*binary version"):
        cifar10.Cifar10(tmp_path, cifar10.TRAINING, 32, augment=True)


def test_a_digit_is_enlarged_over_three_channels():
    digits = uci_digits.load()[0]
    label, image = EnlargedDigits(digits, 40, augment=True).sample(7, None)
    assert (label, image.shape, image.dtype) == (digits.labels[7], (3, 40, 40), np.float32)
    assert np.allclose(image * 0.376 + 0.305, np.kron(digits.images[7], np.ones((5, 5))), atol=1e-6)


def test_synthetic_data_is_noise_with_ten_labels():
    labels, images = zip(*(Synthetic(32, 0).sample(index, None) for index in range(95, 105)), strict=True)
    assert sorted(labels) == list(range(10))
    assert (np.shape(images), np.std(images)) == ((10, 3, 32, 32), pytest.approx(1, abs=0.02))


@pytest.mark.parametrize(
    ("params", "source", "sides"),
    [
        ({}, "digits", (32, 32)),
        ({"data": "/data"}, "imagenet", (224, 224)),
        ({"data": "/data", "image_size": 192, "validation_image_size": 224}, "imagenet", (192, 224)),
        ({"data": "/data", "dataset": "cifar10", "image_size": 64}, "cifar10", (64, 64)),
    ],
)
def test_defaults_follow_the_data(params, source, sides):
    parsed = ResNet50Params.parse(params)
    assert (parsed.source, parsed.training_side, parsed.validation_side) == (source, *sides)


@pytest.mark.parametrize(
    ("params", "name", "words"),
    [
        ({"dataset": "cifar10"}, "data", "is missing"),
        ({"dataset": "synthetic", "data": "/data"}, "data", "no effect"),
        ({"dataset": "synthetic", "validation_image_size": 64}, "validation_image_size", "no effect"),
        ({"dataset": "cifar10", "data": "/data", "classes": 5}, "classes", "at least 10"),
        ({"batch_size": 1}, "batch_size", "at least 2"),
    ],
)
def test_params_that_do_not_fit_together_are_named(params, name, words):
    [(found, message)] = check_params("resnet50", params)
    assert found == name
    assert words in message
