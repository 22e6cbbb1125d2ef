import json
import re
import shutil

import numpy as np
import pytest
import scipy.io
from PIL import Image
from tiny_centerface import POINTS, by_picture, cells, tiny_params

from ranklaunch_worker.recipes.catalog import check_params
from ranklaunch_worker.recipes.centerface import augmentation, demo, samples, widerface
from ranklaunch_worker.recipes.centerface.faces import Faces
from ranklaunch_worker.session import UsageError


@pytest.fixture
def root(tmp_path):
    tiny_params(tmp_path)
    return tmp_path


def open_both(root):
    return widerface.Training(root, 64, 64), widerface.Validation(root, 64)


def test_the_layout_is_read_whatever_else_lies_in_it(root):
    event = root / "images/val/images/0--Parade"
    (event / "b.jpg").rename(event / "b.JPG")
    (event / ".DS_Store").write_text("")
    event.rename(root / "elsewhere")
    event.symlink_to(root / "elsewhere")
    training, validation = open_both(root)

    assert len(training) == 8
    _, faces = training.entries[0]
    assert faces.boxes[1].tolist() == [60, 20, 80, 44]
    assert faces.landmarks[0].tolist() == POINTS
    assert np.isnan(faces.landmarks[1:]).all()

    assert [validation.name(index) for index in range(len(validation))] == ["a", "b", "c"]
    assert validation.sample(1, None)[1].levels.tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    assert validation.sample(2, None)[1].levels.tolist() == [[0, 0, 0], [1, 1, 0], [1, 1, 1]]


def rewrite_annotations(root, ids, annotations, encoding="utf-8"):
    images = [{"id": key, "file_name": f"0--Parade/{number}.jpg"} for number, key in enumerate(ids)]
    file = root / "annotations/train.json"
    file.write_text(json.dumps({"images": images, "annotations": annotations}), encoding)
    return file


def faces_by_name(root):
    return {path.name: len(faces) for path, faces in widerface.Training(root, 64, 64).entries}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_id_matches_as_number_or_text_and_a_byte_order_mark_is_read(root, capsys, encoding):
    faces = [{"image_id": key, "bbox": [2, 3, 8, 8]} for key in ("40", 40, 50, 60.0)]
    rewrite_annotations(root, [40, "50", 60], faces, encoding)
    assert faces_by_name(root) == {"0.jpg": 2, "1.jpg": 1, "2.jpg": 1}
    assert "left out" not in capsys.readouterr().err


def test_annotations_that_cannot_be_used_are_counted(root, capsys):
    good, flat, unknown = [2, 3, 8, 8], [2, 3, 8, 0], [None, 3, 8, 8]
    boxes = [(1, good), (1, flat), (1, unknown), (2, flat), (77, good), (77, good)]
    file = rewrite_annotations(root, [1, 2, 3], [{"image_id": key, "bbox": box} for key, box in boxes])
    assert faces_by_name(root) == {"0.jpg": 1}
    assert capsys.readouterr().err.splitlines() == [
        f"data: left out of {file}: annotations that match no image's id (2, such as image_id 77)",
        f"data: left out of {file}: boxes without a finite area (3, such as one in 0--Parade/0.jpg)",
        f"data: left out of {file}: pictures without faces (2, such as 0--Parade/1.jpg)",
    ]


@pytest.mark.parametrize(
    ("ids", "face", "cause"),
    [
        ([1, "1"], {"bbox": [2, 3, 8, 8]}, "0.jpg and 0--Parade/1.jpg share the id 1"),
        ([0, 1], {}, "1.jpg needs a bbox of 4"),
        ([0, 1], {"bbox": [2, 3, 8]}, "1.jpg needs a bbox of 4"),
        ([0, 1], {"bbox": [2, 3, 8, 8], "keypoints": [4] * 10}, "1.jpg needs .* keypoints of 15"),
    ],
)
def test_an_ambiguous_or_malformed_annotation_is_refused_with_its_picture(root, ids, face, cause):
    rewrite_annotations(root, ids, [{"image_id": 1, **face}])
    with pytest.raises(UsageError, match=f"train.json cannot be used .*{cause}"):
        faces_by_name(root)


def test_a_validation_picture_is_padded_evenly_and_blue_comes_first():
    truth = samples.Truth(Image.new("RGB", (128, 64), (255, 0, 51)), np.empty((0, 4)), np.empty((3, 0)))
    pixels, _ = samples.validation_sample(truth, 64)
    mean, deviation = np.array([0.408, 0.447, 0.470]), np.array([0.289, 0.274, 0.278])
    assert pixels[:, 32, 5] == pytest.approx(([0.2, 0, 1] - mean) / deviation, abs=1e-5)
    assert pixels[:, 14, 5] == pytest.approx(-mean / deviation)
    assert pixels[:, 49, 5] == pytest.approx(-mean / deviation)


def test_boxes_and_landmarks_follow_the_augmented_picture():
    pixels = np.zeros((150, 200, 3), np.uint8)
    pixels[60:90, 80:120] = 255
    points = np.array([[[90, 66], [110, 67], [98, 75], [92, 84], [108, 85]]], float)
    faces = Faces(np.array([[80.0, 60, 120, 90]]), points)
    flips, whites = set(), []
    for seed in range(20):
        colours, moved = augmentation.augment(Image.fromarray(pixels), faces, 96, np.random.default_rng(seed))
        if (moved.boxes < 3).any() or (moved.boxes > 93).any():
            continue
        grey = colours.mean(axis=2)
        rows, columns = np.nonzero(grey > (grey.min() + grey.max()) / 2)
        bright = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert moved.boxes[0] == pytest.approx(bright, abs=1.5)
        inside = (moved.landmarks[0] - moved.boxes[0, :2]) / moved.sizes[0] * (40, 30)
        is_flipped = inside[2, 0] > 20
        mirrored = [[10, 7], [30, 6], [22, 15], [12, 25], [28, 24]]  # the left eye is still on the left
        assert inside == pytest.approx(np.array(mirrored) if is_flipped else points[0] - (80, 60))
        flips.add(is_flipped)
        whites.append(grey.max())
    assert flips == {True, False}
    assert len(set(whites)) == len(whites)  # each sample has a colour jitter of its own


def test_the_anchor_is_no_larger_than_the_nearest():
    rng, faces = np.random.default_rng(0), Faces.without_landmarks(np.array([[0.0, 0, 25, 25]]))
    sides = [25 * augmentation.anchor_scale(faces, rng) for _ in range(500)]
    assert 16 / 2 <= min(sides) < 9
    assert 44 < max(sides) <= 24 * 2


def test_landmarks_of_a_tiny_face_are_not_learnt():
    faces = Faces(np.array([[50.0, 50, 50.01, 50.01], [20, 20, 80, 80]]), np.full((2, 5, 2), 50.0))
    found = [
        augmentation.augment(Image.new("RGB", (100, 100)), faces, 64, np.random.default_rng(seed))[1]
        for seed in range(8)
    ]
    # The tiny one has landmarks only when it is itself enlarged to an anchor.
    assert {np.isnan(each.landmarks[0]).all() for each in found} == {True, False}
    assert not any(np.isnan(each.landmarks[1]).any() for each in found)


def test_no_more_than_max_faces_become_targets():
    faces = Faces.without_landmarks(np.array([[x, 0.0, x + 8, 8] for x in range(-32, 64, 8)]))
    colours, rng = np.zeros((64, 64, 3), np.float32), np.random.default_rng(0)
    assert [(samples.training_sample(colours, faces, most, rng)[1] == 1).sum() for most in (6, 64)] == [6, 8]


@pytest.mark.parametrize(
    "part",
    [
        "",
        "images/train/images",
        "images/train/images/0--Parade/3.jpg",
        "images/val/images/1--Handshaking/c.jpg",
        "annotations/train.json",
        "ground_truth/wider_face_val.mat",
        "ground_truth/wider_medium_val.mat",
    ],
)
def test_what_is_missing_is_named_with_the_layout(root, part):
    path = root / part
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(UsageError, match=f"{re.escape(str(path))} does not exist.*Expected.*EVENT"):
        open_both(root)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("annotations/train.json", "{", "cannot be read as JSON"),
        ("annotations/train.json", '{"images": [], "images": []}', 'key "images" comes twice'),
        ("annotations/train.json", json.dumps({"images": []}), "lacks 'annotations'"),
        ("annotations/train.json", json.dumps({"images": [], "annotations": []}), "lists no face"),
        ("ground_truth/wider_face_val.mat", "", "cannot be used"),
        ("ground_truth/wider_face_val.mat", {"other": 1}, "lacks 'event_list'"),
        ("ground_truth/wider_easy_val.mat", {"gt_list": cells([cells([1])])}, "1 pictures, not 3"),
        ("ground_truth/wider_hard_val.mat", {"gt_list": by_picture(lambda name: 4)}, "names a face"),
    ],
)
def test_an_unusable_list_is_named(root, file, content, cause):
    (root / file).write_text(content) if isinstance(content, str) else scipy.io.savemat(root / file, content)
    with pytest.raises(UsageError, match=f"{file}.*{cause}.*Expected"):
        open_both(root)


def test_a_broken_image_is_named(root):
    for file in ("train/images/0--Parade/0.jpg", "val/images/0--Parade/a.jpg"):
        (root / "images" / file).write_text("no picture")
    for data, name in zip(open_both(root), ("0.jpg", "a.jpg"), strict=True):
        with pytest.raises(UsageError, match=f"{name} cannot be read"):
            data.sample(0, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("name", "value"), [("image_size", 100), ("validation_size", 830), ("iou", 0), ("heat_prior", 0)]
)
def test_impossible_values_are_refused(name, value):
    assert [parameter for parameter, _ in check_params("centerface", {name: value})] == [name]


def test_the_demonstration_holds_its_faces_out():
    training, validation = demo.Training(64, 64), demo.Validation(128)
    assert (len(training.faces), len(validation.faces)) == (80, 20)
    trained = {patch.tobytes() for patch in (*training.faces, *training.others)}
    assert not trained & {patch.tobytes() for patch in validation.faces}

    _, heat, *_, landmark_mask = training.sample(0, np.random.default_rng(0))
    assert heat.max() == 1
    assert not landmark_mask.any()

    _, truth = validation.sample(0, None)
    variants = [Image.fromarray(face[:, ::step]) for face in validation.faces for step in (1, -1)]
    for box in truth.boxes:
        shown = truth.image.crop(tuple(box)).convert("L")
        assert shown.tobytes() in {
            f.resize(shown.size, Image.Resampling.BILINEAR).tobytes() for f in variants
        }
